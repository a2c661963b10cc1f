"""Arrays in host memory, and the conversions that every CPU op shares."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from hangsafe._base import capturing
from hangsafe._device import dtypes, layout
from hangsafe._device.array import Array, Storage
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Backend
from hangsafe._device.layout import Shape

Values = NDArray[Any]
P = ParamSpec("P")
T = TypeVar("T")


class CpuStorage(Storage):
    memory: Values | None = None  # the whole block as one axis, made for the first view


class CpuArray(Array):
    """`data` starts `offset` elements into its storage. Ops reach it through `read` and `write`."""

    __slots__ = ("data", "offset")

    offset: int
    storage: CpuStorage

    def __init__(self, backend: Backend, data: Values, dtype: DType, storage: CpuStorage, offset: int = 0) -> None:
        self.backend = backend
        self.data = data
        self.dtype = dtype
        self.shape = data.shape
        self.storage = storage
        self.offset = offset

    @property
    def strides(self) -> Shape:
        data = self.data
        return _in_elements(data.strides, data.itemsize) if data.size else layout.row_major(self.shape)

    def view(self, shape: Shape, strides: Shape, offset: int = 0) -> CpuArray:
        storage, host = self.storage, self.data.dtype
        if storage.memory is None:
            # With no view yet, this is the dense array that the storage was made for.
            storage.memory = self.data.ravel("K")
        offset += self.offset
        if 0 in shape:
            data = np.empty(shape, host)
        else:
            data = np.ndarray(shape, host, storage.memory, offset * host.itemsize, _in_bytes(strides, host.itemsize))
        return CpuArray(self.backend, data, self.dtype, storage, offset)


@lru_cache(maxsize=4096)
def _in_elements(strides: Shape, itemsize: int) -> Shape:
    return tuple(stride // itemsize for stride in strides)


@lru_cache(maxsize=4096)
def _in_bytes(strides: Shape, itemsize: int) -> Shape:
    return tuple(stride * itemsize for stride in strides)


def allocate(shape: Shape, host: np.dtype[Any], strides: Shape | None) -> Values:
    """Uninitialised values with dense `strides`, row-major by default."""
    data = np.empty(shape, host)
    if strides is None or data.size == 0:
        return data
    return np.ndarray(shape, host, data, 0, _in_bytes(strides, host.itemsize))


def quiet(function: Callable[P, T]) -> Callable[P, T]:
    """Makes inf and NaN ordinary results, whatever the user told `numpy.seterr`."""

    @wraps(function)
    def quiet_function(*args: P.args, **kwargs: P.kwargs) -> T:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return quiet_function


def read(x: Any) -> Values:
    """The memory of the CpuArray `x`, once pushed ops have finished writing it."""
    x.storage.before_read()
    return x.data


def write(x: Any) -> Values:
    """The memory of the CpuArray `x`, once nothing else needs its old value."""
    capturing.refuse("writing to a CPU tensor", "keep it on the GPU, or update it outside the step")
    x.storage.before_write()
    return x.data


def read_working(x: Array) -> Values:
    """`read`, in the type that arithmetic is done in. The result may be the array's own memory."""
    return read(x).astype(dtypes.working(x.dtype).host, copy=False)


def read_image(x: Array) -> Values:
    """`read_working`, as contiguous NHWC."""
    return np.ascontiguousarray(read(x).transpose(0, 2, 3, 1), dtypes.working(x.dtype).host)


def convert(values: Values, dtype: DType) -> Values:
    """`values` as `dtype` holds them; not a copy if nothing changes."""
    values = np.asarray(values).astype(dtype.host, copy=False)
    return _round_to_bfloat16(values) if dtype is dtypes.bfloat16 else values


def _round_to_bfloat16(values: Values) -> Values:
    bits = values.view(np.uint32)
    rounded = np.asarray(bits >> np.uint32(16))
    rounded &= np.uint32(1)  # ties go to the even neighbour
    rounded += np.uint32(0x7FFF)
    rounded += bits
    rounded &= np.uint32(0xFFFF0000)
    result = rounded.view(np.float32)
    np.copyto(result, np.float32("nan"), where=np.isnan(values))  # the carry can turn a NaN into a number
    return result


def store(x: Array, values: Values) -> None:
    """Overwrites `x` with `values`, converted and broadcast."""
    np.copyto(write(x), convert(values, x.dtype))


def adopt(backend: Backend, values: Values, dtype: DType) -> CpuArray:
    """Makes an array of dense `values` that nothing else refers to."""
    return CpuArray(backend, convert(values, dtype), dtype, CpuStorage())


def adopt_image(backend: Backend, values: Values, dtype: DType) -> CpuArray:
    """`adopt` for NHWC values, which need not be dense."""
    return adopt(backend, np.ascontiguousarray(values).transpose(0, 3, 1, 2), dtype)


def zero_unless(keep: Values, values: Values) -> Values:
    """`numpy.where(keep, values, 0)` with no branch to mispredict. Multiplying the floats would keep inf and NaN."""
    values = np.asarray(values)
    return np.asarray(values.view(f"i{values.itemsize}") * keep).view(values.dtype)
