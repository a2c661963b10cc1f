"""Shorthands on arrays, for the ops and their gradients. Nothing here checks its arguments or records history."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from hangsafe._base import capturing
from hangsafe._device import layout
from hangsafe._device.array import Array
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from hangsafe._device.interface import Backend, Scalar


@lru_cache(maxsize=4096)
def broadcast(*shapes: Shape) -> Shape | None:
    """The shape that all of these stretch to, if there is one."""
    rank = max(len(shape) for shape in shapes)
    common = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if common[axis] == 1:
                common[axis] = size
            elif size not in (1, common[axis]):
                return None
    return tuple(common)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return shape == target or broadcast(shape, target) == target


def map(op: str, *operands: Array | Scalar, dtype: DType | None = None) -> Array:
    """An elementwise op, by default in the type of the first array."""
    arrays = [each for each in operands if not isinstance(each, int | float)]
    first = arrays[0]
    shape = first.shape if len(arrays) == 1 else broadcast(*[each.shape for each in arrays])
    assert shape is not None
    return first.backend.map(op, operands, shape, dtype or first.dtype)


def where(condition: Array, chosen: Array | Scalar, other: Array | Scalar, dtype: DType) -> Array:
    return map("where", condition, chosen, other, dtype=dtype)


def cast(x: Array, dtype: DType) -> Array:
    return x if x.dtype is dtype else x.backend.map("copy", (x,), x.shape, dtype)


def write(target: Array, value: Array | Scalar) -> Array:
    target.backend.map("copy", (value,), target.shape, target.dtype, target)
    return target


def plus_bias(fresh: Array, bias: Array) -> Array:
    """Overwrites `fresh`, except in a step that fuses, where the sum costs nothing until it is read."""
    step = capturing.thread.step
    return fresh.backend.map("add", (fresh, bias), fresh.shape, fresh.dtype, None if step and step.fuses else fresh)


def copy(x: Array, strides: Shape | None = None, dtype: DType | None = None) -> Array:
    if strides is None:
        return x.backend.map("copy", (x,), x.shape, dtype or x.dtype)
    return write(x.backend.empty(x.shape, dtype or x.dtype, strides), x)


def full(backend: Backend, shape: Shape, value: Scalar, dtype: DType, strides: Shape | None = None) -> Array:
    return write(backend.empty(shape, dtype, strides), value)


def sum_to(x: Array, shape: Shape, dtype: DType) -> Array:
    """Undoes a broadcast from `shape`, and a cast from `dtype`."""
    if x.shape == shape:
        return cast(x, dtype)
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return reshape(x.backend.reduce("sum", x, axes, dtype) if axes else cast(x, dtype), shape)


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def narrow(x: Array, axis: int, start: int, length: int) -> Array:
    strides = x.strides
    return x.view(replaced(x.shape, axis, length), strides, start * strides[axis] if length else 0)


def expand(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else x.view(shape, layout.broadcast_strides(x.shape, x.strides, shape))


def permute(x: Array, order: Sequence[int]) -> Array:
    shape, strides = x.shape, x.strides
    return x.view(tuple([shape[axis] for axis in order]), tuple([strides[axis] for axis in order]))


def transpose(x: Array) -> Array:
    """Swaps the last two axes."""
    shape, strides = x.shape, x.strides
    return x.view((*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))


def reshape(x: Array, shape: Shape) -> Array:
    """A view where the strides allow one, else a row-major copy."""
    if x.shape == shape:
        return x
    strides = strides_after_reshape(x.shape, x.strides, shape)
    if strides is None:
        return copy(x, layout.row_major(x.shape)).view(shape, layout.row_major(shape))
    return x.view(shape, strides)


@lru_cache(maxsize=4096)
def strides_after_reshape(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    if math.prod(shape) == 0:
        return layout.row_major(target)
    runs: list[tuple[int, int]] = []  # (elements, stride) of each stretch of axes that is evenly spaced in memory
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if runs and runs[-1][1] == size * stride:
            size *= runs.pop()[0]
        runs.append((size, stride))
    found, left, step = [], 1, 1
    for size in reversed(target):
        if size > 1 and left == 1:
            left, step = runs.pop()
        if left % size:
            return None
        found.append(step)
        left //= size
        step *= size
    return tuple(reversed(found))
