"""Settings of the back ends, under PyTorch's names."""

from typing import TYPE_CHECKING

from hangsafe._base import missing
from hangsafe._device.backends import device, device_of, get, in_use, manual_seed  # noqa: F401  (their old home)
from hangsafe.backends import cudnn, mps

__all__ = ["cudnn", "mps"]

if not TYPE_CHECKING:  # so that a type checker still reports unknown names
    __getattr__ = missing.getattr_for(__name__)
