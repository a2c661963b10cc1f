"""`hs.accelerator`: the only kind is CUDA."""

from hangsafe._device.backends import device
from hangsafe.cuda import current_device as current_device_index
from hangsafe.cuda import device_count, is_available, synchronize
from hangsafe.cuda import set_device as set_device_index

__all__ = [
    "current_accelerator",
    "current_device_index",
    "device_count",
    "is_available",
    "set_device_index",
    "synchronize",
]


def current_accelerator(check_available: bool = False) -> device | None:
    return device("cuda") if is_available() else None
