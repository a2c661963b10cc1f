"""Mixed precision: which ops run in a 16-bit type, and which in float32."""

from __future__ import annotations

from hangsafe._base.checks import keywords, option
from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.dtypes import DType
from hangsafe._tensor.modes import Scope, state


class autocast(Scope):
    """On this thread and kind of device, convolutions and matrix products run in `dtype`, and losses in float32."""

    @keywords
    def __init__(
        self, device_type: str, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        if not isinstance(device_type, str):
            raise TypeError(f"autocast: got device_type={device_type!r}, expected 'cpu' or 'cuda', as in device.type")
        device_type = device_type.partition(":")[0]
        option("autocast", "device_type", device_type, ("cpu", "cuda"))
        if dtype is None:
            dtype = getattr(state, device_type) or (dtypes.float16 if device_type == "cuda" else dtypes.bfloat16)
        if enabled and dtype not in (dtypes.float16, dtypes.bfloat16, dtypes.float32):
            raise TypeError(f"autocast: got dtype={dtype!r}, expected hangsafe.float16 or hangsafe.bfloat16")
        super().__init__(device_type, dtype if enabled and dtype is not dtypes.float32 else None)


def is_on(x: Array) -> bool:
    return getattr(state, x.backend.type) is not None


def lowered(x: Array) -> DType:
    """The type in which a convolution or a matrix product reads `x`."""
    dtype = getattr(state, x.backend.type)
    if dtype is None or x.dtype is dtypes.float64 or not x.dtype.is_floating_point:
        return x.dtype
    return dtype


def raised(x: Array) -> DType:
    """The type in which an op that needs range or precision gives its result for `x`."""
    return x.dtype if getattr(state, x.backend.type) is None else dtypes.working(x.dtype)
