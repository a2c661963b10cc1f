"""`hs.cuda.amp`: PyTorch's earlier spelling of `hs.amp`."""

import functools

from hangsafe import amp
from hangsafe._device.dtypes import DType, float16


class autocast(amp.autocast):
    def __init__(self, enabled: bool = True, dtype: DType = float16, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled)


class GradScaler(amp.GradScaler):
    __init__ = functools.partialmethod(amp.GradScaler.__init__, "cuda")


custom_fwd = functools.partial(amp.custom_fwd, device_type="cuda")
custom_bwd = functools.partial(amp.custom_bwd, device_type="cuda")
