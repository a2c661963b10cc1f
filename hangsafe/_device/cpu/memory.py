"""Allocation, and the ways in and out of the back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hangsafe._base import capturing
from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.cpu.array import CpuArray, CpuStorage, Values, adopt, allocate, quiet, read, write
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Backend
from hangsafe._device.layout import Shape


def empty(backend: Backend, shape: Shape, dtype: DType, strides: Shape | None = None) -> Array:
    return CpuArray(backend, allocate(shape, dtype.host, strides), dtype, CpuStorage())


def _copy(values: Values) -> Values:
    broadcast = any(stride == 0 and size > 1 for size, stride in zip(values.shape, values.strides, strict=True))
    return np.array(values, order="C" if broadcast else "K")


@quiet
def from_host(backend: Backend, values: Values, dtype: DType) -> Array:
    return adopt(backend, _copy(values), dtype)


def to_host(backend: Backend, x: Array, what: str) -> Values:
    return _copy(read(x))


def mirror(backend: Backend, read: Callable[[], Sequence[float]], target: Array) -> None:
    def refresh() -> None:
        values = np.asarray(read(), np.float64).reshape(target.shape)
        np.copyto(write(target), values)

    capturing.repeat(refresh)


def to_dlpack(backend: Backend, x: Array, stream: int | None) -> Any:
    if x.dtype is dtypes.bfloat16:
        raise BufferError("DLPack cannot share a bfloat16 tensor on the CPU, which is held as float32: call .float()")
    # The consumer may write at any time, so deferred ops cannot be left to read this memory later.
    if x.storage.on_overwrite is not None:
        x.storage.on_overwrite()
    return read(x).__dlpack__()


class _Writable:
    """Presents the same memory as writable, and keeps it alive."""

    def __init__(self, values: Values) -> None:
        self.values = values
        interface = values.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def from_dlpack(backend: Backend, source: Any) -> Array:
    if isinstance(source, np.ndarray):
        data = np.asarray(source)
    else:
        data = np.from_dlpack(source)
        # Older NumPy marks every import read-only, although DLPack's consumers may write.
        if not data.flags.writeable and np.lib.NumpyVersion(np.__version__) < "2.2.5":
            data = np.asarray(_Writable(data))
    dtype = dtypes.from_numpy(data.dtype)
    if not data.dtype.isnative or any(stride < 0 or stride % data.itemsize for stride in data.strides):
        raise BufferError(
            f"from_dlpack got dtype {data.dtype.str} with byte strides {data.strides}, expected native byte order and "
            "strides that are whole elements and not negative: copy the array first"
        )
    storage = CpuStorage()
    if data.size:
        last = sum((size - 1) * stride for size, stride in zip(data.shape, data.strides, strict=True))
        storage.memory = as_strided(data, (last // data.itemsize + 1,), (data.itemsize,))
    return CpuArray(backend, data, dtype, storage)
