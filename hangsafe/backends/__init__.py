"""Settings of the back ends."""

from hangsafe._device.backends import device, device_of, get, in_use, manual_seed  # noqa: F401  (their old home)
