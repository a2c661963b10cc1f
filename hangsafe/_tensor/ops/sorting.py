"""Sorting, and what follows from an order. Sorts are always stable, and NaN is the largest value."""

from __future__ import annotations

import math
from typing import Any

from hangsafe._base.checks import option
from hangsafe._device import dtypes
from hangsafe._tensor.ops import arguments, creation, shapes
from hangsafe._tensor.ops.arithmetic import where
from hangsafe._tensor.ops.elementwise import Operand
from hangsafe._tensor.ops.indexing import put
from hangsafe._tensor.ops.reductions import Extremes
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


def _first(op: str, input: Tensor, dim: int, descending: bool, count: int | None = None) -> Tensor:
    """The positions of the first `count` elements in sorted order."""
    axis = arguments.axis(op, dim, input.ndim)
    size = input.shape[axis] if input.shape else 1
    count = size if count is None else arguments.integer(op, "k", count)
    if not 0 <= count <= size:
        raise ValueError(f"{op}: got k={count}, expected 0 to {size}, the size of dimension {axis}")
    if not input.shape:
        return input.new_zeros((), dtype=dtypes.int64)
    rows = input.detach().movedim(axis, -1)._array
    return Tensor(rows.backend.argsort(rows, bool(descending), count)).movedim(-1, axis)


def _at(input: Tensor, dim: int, indices: Tensor, keepdim: bool = True) -> Extremes:
    values = input.gather(dim, indices)
    return Extremes(values, indices) if keepdim else Extremes(values.squeeze(dim), indices.squeeze(dim))


@export
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Tensor:
    return _first("argsort", input, dim, descending).contiguous()


@export
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Extremes:
    return _at(input, dim, _first("sort", input, dim, descending).contiguous())


@export
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
    return _at(input, dim, _first("topk", input, dim, largest, k).contiguous())


@export
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Extremes:
    if k < 1:
        raise ValueError(f"kthvalue: got k={k}, expected at least 1")
    first = _first("kthvalue", input, dim, False, k)
    return _at(input, dim, first.narrow(dim, k - 1, 1) if input.shape else first, keepdim)


@export
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middle values. Along a `dim`, values and indices."""
    if dim is None:
        return median(input.ravel(), 0).values
    size = input.shape[arguments.axis("median", dim, input.ndim)] if input.shape else 1
    if not size:
        raise ValueError(f"median: got shape {input.shape}, expected at least one element along dimension {dim}")
    has_nan, first_nan = input.isnan().max(dim, True)
    return _at(input, dim, where(has_nan, first_nan, kthvalue(input, (size + 1) // 2, dim, True).indices), keepdim)


@export
def quantile(
    input: Tensor, q: Operand, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    option("quantile", "interpolation", interpolation, ("linear", "lower", "higher", "nearest", "midpoint"))
    arguments.floating("quantile", input._array)
    if not input.numel() or (q.ndim > 1 if isinstance(q, Tensor) else not 0 <= q <= 1):
        raise ValueError(f"quantile: got shape {input.shape} and q={q}, expected some elements and shares from 0 to 1")
    shares = q if isinstance(q, Tensor) else input.new_full((), q)
    axes = arguments.axes("quantile", dim, input.ndim)
    shape = [1 if axis in axes else size for axis, size in enumerate(input.shape) if keepdim or axis not in axes]
    rows = sort(input.movedim(axes, tuple(range(-len(axes), 0))).reshape(math.prod(shape), -1)).values
    last = rows.shape[1] - 1
    rank = where(rows[:, last:].isnan(), last, shares.ravel() * last)
    rounding = {"lower": Tensor.floor, "higher": Tensor.ceil, "nearest": Tensor.round}.get(interpolation)
    if rounding is not None:
        rank = rounding(rank)
    below, above = (rows.gather(1, place.long()) for place in (rank.floor(), rank.ceil()))
    out = below.lerp(above, 0.5 if interpolation == "midpoint" else rank - rank.floor()) if rounding is None else below
    return out.t().reshape(*shares.shape, *shape)


@export("hs")
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search for all the values at once."""
    option("searchsorted", "side", side or "left", ("left", "right"))
    rows = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    values = input if isinstance(input, Tensor) else creation.full((), input, device=rows.device)
    if not rows.shape or (rows.ndim > 1 and rows.shape[:-1] != values.shape[:-1]):
        raise ValueError(
            f"searchsorted: got shapes {rows.shape} and {values.shape}, expected one sequence, or one for each row"
        )
    wanted, size = values.ravel() if rows.ndim == 1 else values, rows.shape[-1]
    found = wanted.new_zeros(wanted.shape, dtype=dtypes.int64)
    for bit in reversed(range(size.bit_length())):
        further = (found + (1 << bit)).clamp(max=size)
        passed = rows.gather(-1, further - 1)
        found = where(passed > wanted if right or side == "right" else passed >= wanted, found, further)
    return found.reshape(values.shape).to(dtypes.int32 if out_int32 else dtypes.int64)


@export("hs")
def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    if boundaries.ndim != 1:
        raise ValueError(f"bucketize: got boundaries of shape {boundaries.shape}, expected one dimension")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@export("hs")
def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    if not isinstance(elements, Tensor) or not isinstance(test_elements, Tensor):
        found = (test_elements == elements) if isinstance(test_elements, Tensor) else elements == test_elements
        assert isinstance(found, Tensor)
        return (found if isinstance(elements, Tensor) else found.any()) ^ invert
    if not test_elements.numel():
        return elements.new_full(elements.shape, invert, dtype=dtypes.bool_)
    known = sort(test_elements.ravel()).values
    return (known[searchsorted(known, elements).clamp(max=len(known) - 1)] == elements) ^ invert


@export
def repeat_interleave(
    input: Tensor, repeats: int | Tensor | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """With a tensor of `repeats`, the result's size is read from the device unless `output_size` gives it."""
    if repeats is None:
        input, repeats = creation.arange(input.numel(), dtype=input.dtype, device=input.device), input
    if dim is None:
        input, dim = input.ravel(), 0
    axis = arguments.axis_of("repeat_interleave", input, dim)
    if not isinstance(repeats, Tensor):
        counts = [
            arguments.sizes("repeat_interleave", repeats)[0] if each == axis + 1 else 1
            for each in range(input.ndim + 1)
        ]
        return input.unsqueeze(axis + 1).repeat(counts).flatten(axis, axis + 1)
    ends = repeats.expand(input.shape[axis]).cumsum(0)
    if output_size is None:
        if (repeats < 0).any():
            raise ValueError("repeat_interleave: got negative repeats, expected 0 or more")
        output_size = int(ends[-1]) if len(ends) else 0
    return input.index_select(axis, searchsorted(ends, creation.arange(output_size, device=ends.device), right=True))


def _runs(op: str, input: Tensor, order: bool, dim: int | None, inverse: bool, counts: bool) -> Any:
    """One of each run of equal elements or slices, after sorting them if `order`."""
    items = input.detach().ravel() if dim is None else input.detach().movedim(arguments.axis_of(op, input, dim), 0)
    count = len(items)
    rows, places = items.reshape(count, math.prod(items.shape[1:])), creation.arange(count, device=input.device)
    for column in reversed(rows.unbind(1)) if order else ():
        places = places[argsort(column[places])]
    rows = rows[places]
    is_first = shapes.cat([rows.new_ones(min(count, 1), dtype=dtypes.bool_), (rows[1:] != rows[:-1]).any(1)])
    starts = is_first.nonzero()[:, 0]
    out = [items[places[starts]].movedim(0, dim or 0)]
    if inverse:
        out.append(put(places, places, is_first.cumsum(0) - 1).reshape(input.shape if dim is None else count))
    if counts:
        out.append(starts.diff(append=starts.new_full((1,), count)))
    return tuple(out) if inverse or counts else out[0]


@export
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    return _runs("unique", input, True, dim, return_inverse, return_counts)


@export
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _runs("unique_consecutive", input, False, dim, return_inverse, return_counts)
