"""Checks that many ops share. Each error names the op, what came and what was expected."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hangsafe._base.checks import type_name
from hangsafe._device.array import Array
from hangsafe._device.backends import device_of
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Pair, Scalar
from hangsafe._device.layout import Shape
from hangsafe._tensor.tensor import Tensor

Dims = int | Sequence[int]


def integer(op: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: got {name}={value!r}, expected an integer") from None


def integers(op: str, name: str, values: Any) -> Shape:
    """Accepts `2`, `(2, 3)`, and the `((2, 3),)` that `*args` makes of it."""
    if not isinstance(values, tuple | list):
        return (integer(op, name, values),)
    if len(values) == 1 and isinstance(values[0], tuple | list):
        values = values[0]
    try:
        return tuple([operator.index(value) for value in values])
    except TypeError:
        raise TypeError(f"{op}: got {name}={values!r}, expected integers") from None


def sizes(op: str, values: Any) -> Shape:
    shape = integers(op, "size", values)
    if any(size < 0 for size in shape):
        raise ValueError(f"{op}: got size {shape}, expected no negative sizes")
    return shape


def per_axis(op: str, name: str, value: Any, rank: int, least: int) -> Shape:
    """One integer for each of `rank` dimensions, from that many or from one for all."""
    values = integers(op, name, value)
    if len(values) not in (1, rank) or min(values) < least:
        count = {1: "one integer", 2: "one or two integers", 3: "one or three integers"}[rank]
        raise ValueError(f"{op}: got {name}={value!r}, expected {count} of at least {least}")
    return values * (rank // len(values))


def pair(op: str, name: str, value: Any, least: int) -> Pair:
    first, second = per_axis(op, name, value, 2, least)
    return first, second


def hashable(value: Any) -> Any:
    return tuple(value) if type(value) is list else value


def scalar(op: str, value: object) -> Scalar:
    """A plain Python number."""
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float):
        advice = ". Convert it with hs.tensor()." if isinstance(value, np.ndarray | list) else ""
        raise TypeError(f"{op}: got {type_name(value)}, expected a number or a hangsafe Tensor{advice}")
    return value


def axis(op: str, dim: int, rank: int) -> int:
    """A dimension counted from the front. A 0-d tensor takes 0 and -1."""
    dim, rank = integer(op, "dim", dim), max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"{op}: got dim={dim}, expected one from {-rank} to {rank - 1}")
    return dim % rank


def axis_of(op: str, input: Tensor, dim: int) -> int:
    """`axis`, for an op that cannot take a 0-d tensor."""
    if not input.shape:
        raise ValueError(f"{op}: got a 0-d tensor, expected at least one dimension")
    return axis(op, dim, len(input.shape))


def axes(op: str, dims: Dims | None, rank: int) -> Shape:
    """Sorted dimensions; all of them for None or ()."""
    found = [] if dims is None else sorted(axis(op, dim, rank) for dim in integers(op, "dim", dims))
    if len(set(found)) != len(found):
        raise ValueError(f"{op}: got dim={dims}, expected each dimension at most once")
    return tuple(found) if found and rank else tuple(range(rank))


def element_type(op: str, dtype: object, default: DType) -> DType:
    if dtype is None:
        return default
    if not isinstance(dtype, DType):
        raise TypeError(f"{op}: got dtype={dtype!r}, expected a hangsafe type such as hs.float32")
    return dtype


def floating(op: str, x: Array, name: str = "input") -> Array:
    if not x.dtype.is_floating_point:
        raise TypeError(f"{op}: got {name} of {x.dtype}, expected a floating-point type. Convert it with .float().")
    return x


def same_device(op: str, first: Array, *others: Array | None) -> None:
    for other in others:
        if other is not None and other.backend is not first.backend:
            raise ValueError(
                f"{op}: got tensors on {device_of(first.backend)} and {device_of(other.backend)}, expected one "
                "device. Move them with .to()."
            )
