"""`hs.backends.cuda`. Its switches allow less precision, and matrix products do not take that up."""

import contextlib
from types import SimpleNamespace

__path__: list[str] = []  # the CUDA back end's modules were once below it

matmul = SimpleNamespace(allow_tf32=False, allow_fp16_reduced_precision_reduction=False)


def is_built() -> bool:
    return True


def sdp_kernel(*args: bool, **enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Changes nothing, as `nn.attention.sdpa_kernel` does."""
    return contextlib.nullcontext()
