"""Apple's GPUs are not supported, and scripts ask as they choose a device. It answers for `xpu` and `mkldnn` too."""


def is_available() -> bool:
    return False


is_built = is_available
