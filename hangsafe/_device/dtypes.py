"""Element types, and the type that an op on several of them gives."""

from __future__ import annotations

from typing import Any

import numpy as np


class DType:
    """An element type. There is one object per type, so compare with `is` or `==`."""

    __slots__ = ("host", "is_floating_point", "itemsize", "name")

    def __init__(self, name: str, itemsize: int, host: str | None = None) -> None:
        self.name = name
        self.itemsize = itemsize
        self.is_floating_point = "float" in name
        self.host: np.dtype[Any] = np.dtype(host or name)  # how NumPy holds these values

    def __repr__(self) -> str:
        return f"hangsafe.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return by_name, (self.name,)


bool_ = DType("bool", 1)
uint8 = DType("uint8", 1)
int8 = DType("int8", 1)
int16 = DType("int16", 2)
int32 = DType("int32", 4)
int64 = DType("int64", 8)
float16 = DType("float16", 2)
bfloat16 = DType("bfloat16", 2, host="float32")  # NumPy has no bfloat16
float32 = DType("float32", 4)
float64 = DType("float64", 8)

ALL = (bool_, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64)
_BY_NAME = {dtype.name: dtype for dtype in ALL}
_BY_HOST = {dtype.host: dtype for dtype in ALL if dtype is not bfloat16}


def by_name(name: str) -> DType:
    return _BY_NAME[name]


def from_numpy(dtype: np.dtype[Any]) -> DType:
    found = _BY_HOST.get(dtype.newbyteorder("="))
    if found is None:
        raise TypeError(f"got NumPy dtype {dtype}, expected one of {', '.join(str(host) for host in _BY_HOST)}")
    return found


def promote(first: DType, second: DType) -> DType:
    """The smallest type that holds both, where any float holds any integer, as in PyTorch."""
    if first is second:
        return first
    if {first, second} == {uint8, int8}:
        return int16
    if {first, second} == {float16, bfloat16}:
        return float32
    return max(first, second, key=ALL.index)


def working(dtype: DType) -> DType:
    """The type that arithmetic is done in: 16-bit floats are only a way to store."""
    return float32 if dtype is float16 or dtype is bfloat16 else dtype


class finfo:
    """The limits of a floating-point type."""

    def __init__(self, type: DType = float32) -> None:
        if not isinstance(type, DType) or not type.is_floating_point:
            raise TypeError(f"finfo: got {type!r}, expected a floating-point type. For integers, use iinfo.")
        limits = np.finfo(type.host)
        self.dtype, self.bits = type.name, 8 * type.itemsize
        self.eps = 2**-7 if type is bfloat16 else float(limits.eps)
        self.max = (2 - self.eps) * 2.0 ** (limits.maxexp - 1)
        self.min = -self.max
        self.tiny = self.smallest_normal = float(limits.tiny)


class iinfo:
    """The limits of an integer type."""

    def __init__(self, type: DType) -> None:
        if not isinstance(type, DType) or type.host.kind not in "iu":
            raise TypeError(f"iinfo: got {type!r}, expected an integer type. For floats, use finfo.")
        limits = np.iinfo(type.host)
        self.dtype, self.bits, self.min, self.max = type.name, limits.bits, limits.min, limits.max
