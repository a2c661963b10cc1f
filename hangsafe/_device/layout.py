"""Shape and stride arithmetic. Strides count elements and are never negative."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

Shape = tuple[int, ...]


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """Strides without gaps, with the axes in `order` from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


@lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Shape:
    return strides_in_order(shape, range(len(shape)))


@lru_cache(maxsize=4096)
def channels_last(shape: Shape) -> Shape:
    """Strides with axis 1 innermost."""
    if len(shape) < 3:
        return row_major(shape)
    return strides_in_order(shape, [0, *range(2, len(shape)), 1])


def axis_order(strides: Shape) -> list[int]:
    """Axes from outermost to innermost in memory."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


@lru_cache(maxsize=4096)
def same_layout(shape: Shape, first: Shape, second: Shape) -> bool:
    """Whether two sets of strides reach the same places; the stride of an axis of one is never used."""
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


@lru_cache(maxsize=4096)
def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements fill a block of memory, in any order of axes."""
    return same_layout(shape, strides, strides_in_order(shape, axis_order(strides)))


@lru_cache(maxsize=4096)
def dense_like(shape: Shape, strides: Shape) -> Shape:
    """Strides without gaps that keep the order of axes, or row-major ones for a broadcast view."""
    if any(stride == 0 and size > 1 for size, stride in zip(shape, strides, strict=True)):
        return row_major(shape)
    return strides_in_order(shape, axis_order(strides))


def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    """Strides that read an array as if it had the shape `target`."""
    kept = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (0,) * (len(target) - len(shape)) + kept


def extent(shape: Shape, strides: Shape) -> int:
    """How many elements lie from the first to the last, gaps included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@lru_cache(maxsize=4096)
def may_overlap(shape: Shape, strides: Shape) -> bool:
    """False if no two elements share a place."""
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < reach:
            return 0 not in shape
        reach += (size - 1) * stride
    return False
