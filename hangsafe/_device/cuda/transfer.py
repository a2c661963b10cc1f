"""Copies between the host and the GPU.

A copy to or from pageable memory would block inside the driver and burn a core. Through a pinned buffer, an upload
does not wait at all, and a download waits in an ordinary recorded sync.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hangsafe._base import capturing
from hangsafe._device import dtypes, layout
from hangsafe._device.cuda import control, elementwise
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.stream import Stream
from hangsafe._device.dtypes import DType

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_PIECE = 32 << 20


def upload(stream: Stream, values: NDArray[Any], dtype: DType) -> CudaArray:
    """`values` are of `dtype` itself, which is therefore not bfloat16."""
    order = layout.axis_order(layout.dense_like(values.shape, tuple(map(abs, values.strides))))
    packed = np.ascontiguousarray(values.transpose(order))
    out = stream.empty(values.shape, dtype, layout.strides_in_order(values.shape, order))
    for start in range(0, packed.nbytes, _PIECE):
        size = min(_PIECE, packed.nbytes - start)
        buffer = stream.staging(size)
        ctypes.memmove(buffer.ptr, packed.ctypes.data + start, size)
        stream.copy(out.pointer + start, buffer.ptr, size, buffer)
    return out


def from_host(backend: CudaBackend, values: NDArray[Any], dtype: DType) -> CudaArray:
    stream = backend.queue().outside
    capturing.refuse("a copy from the host to the GPU", "make the tensor outside the step, and pass it in")
    out = upload(stream, values, dtypes.float32 if dtype is dtypes.bfloat16 else dtype)
    return elementwise.arranged(stream, out, out.strides, dtype)


def to_host(backend: CudaBackend, x: CudaArray, what: str) -> NDArray[Any]:
    stream = backend.queue().outside
    capturing.refuse(what, "return the tensor from the step, and read it outside")
    strides = layout.dense_like(x.shape, x.strides)
    x = elementwise.arranged(stream, x, strides, dtypes.float32 if x.dtype is dtypes.bfloat16 else x.dtype)
    order = layout.axis_order(strides)
    packed = np.empty([x.shape[axis] for axis in order], x.dtype.host)
    address = stream.read(x)
    for start in range(0, packed.nbytes, _PIECE):
        size = min(_PIECE, packed.nbytes - start)
        buffer = stream.staging(size)
        stream.wait(stream.copy(buffer.ptr, address + start, size, buffer))
        ctypes.memmove(packed.ctypes.data + start, buffer.ptr, size)
    return packed.transpose(np.argsort(order))


def mirror(backend: CudaBackend, read: Callable[[], Sequence[float]], target: CudaArray) -> None:
    queue = backend.queue()
    stream = queue.outside
    # All of a replay's host actions come before its graph, so each has an array of its own for the graph to copy.
    staged = target if queue is stream else queue.keep(stream.empty(target.shape, target.dtype))
    capturing.repeat(lambda: control.set_floats(stream, staged, read()))
    if staged is not target:
        elementwise.copy(queue, staged, target)
