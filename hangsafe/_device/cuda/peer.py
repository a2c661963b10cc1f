"""Copies from one GPU to another, ordered by events, with no wait on the host."""

from __future__ import annotations

import math

from hangsafe import _native
from hangsafe._device.cuda import elementwise
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.backend import CudaBackend
from hangsafe._device.layout import dense_like


def copy_to(x: CudaArray, backend: CudaBackend) -> CudaArray:
    """An event must be recorded on its stream's own device, which asking for the queue makes current."""
    source = x.backend.queue().outside  # type: ignore[attr-defined]
    x = elementwise.arranged(source, x, dense_like(x.shape, x.strides))
    address = source.read(x)
    written = source.record()

    target = backend.queue().outside
    out = target.empty(x.shape, x.dtype, x.strides)
    if size := math.prod(x.shape) * x.dtype.itemsize:
        sequence = target.mark("copy from another GPU")
        if source is not target:
            target.node.depend(sequence, source.node)
        with target.user_calls("memory copy"):
            target.gpu.wait_for(target.lane.handle, written)
            target.gpu.copy(target.lane.handle, out.pointer, address, size)
        target.mark("")
        copied = target.record()

        source.backend.queue()
        with _native.driver_wait("stream event"):
            source.gpu.wait_for(source.lane.handle, copied)  # before anything there overwrites or reuses `x`
    return out
