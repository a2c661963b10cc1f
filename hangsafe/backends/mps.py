"""Apple's GPUs are not supported, and scripts ask as they choose a device."""


def is_available() -> bool:
    return False


is_built = is_available
