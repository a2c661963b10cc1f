"""The CUDA back end. Importing this package loads no CUDA library; `get_backend` does."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend
    from hangsafe._device.interface import Backend

backends: dict[int, CudaBackend] = {}
default_index = 0
_creation = threading.Lock()


def get_backend(index: int | None = None) -> Backend:
    index = default_index if index is None else index
    if index not in backends:
        from hangsafe import _native
        from hangsafe._device.cuda import driver
        from hangsafe._device.cuda.backend import CudaBackend

        with _creation, _native.work("starting CUDA"):
            if index not in backends:
                backends[index] = CudaBackend(driver.Gpu(index))
    # Its methods take only its own arrays, which the ops make sure of, but the protocol cannot say.
    return cast("Backend", backends[index])
