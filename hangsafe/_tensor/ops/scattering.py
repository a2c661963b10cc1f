"""Writing at positions that a tensor gives, and reading by a mask.

Each op finds its targets by reading from a tensor of the elements' numbers, and leaves the writing to `indexing.put`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hangsafe._base.checks import option
from hangsafe._device import compute, dtypes
from hangsafe._tensor.ops import arguments, creation, indexing
from hangsafe._tensor.ops.arithmetic import where
from hangsafe._tensor.ops.elementwise import Operand
from hangsafe._tensor.ops.indexing import numbered, put, summed_at
from hangsafe._tensor.ops.rearranging import broadcast_shapes, broadcast_tensors
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


def _same_type(op: str, input: Tensor, source: Tensor) -> Tensor:
    arguments.same_device(op, input._array, source._array)
    if source.dtype is not input.dtype:
        raise TypeError(f"{op}: got a source of {source.dtype}, expected the input's {input.dtype}")
    return source


def _added(input: Tensor, places: Tensor, values: Tensor) -> Tensor:
    return input + summed_at(places, values, input.shape)


def _extreme(input: Tensor, places: Tensor, values: Tensor, largest: bool, counted: Tensor) -> Tensor:
    """`counted` says which elements of `input` compete with the values."""
    places, values, old = places.ravel(), values.ravel(), input.detach()
    order = values.argsort(descending=not largest)  # the best is written last
    best = put(old, places[order], values.detach()[order])
    best = where(counted, best.maximum(old) if largest else best.minimum(old), best)
    if not (input.requires_grad or values.requires_grad):
        return best
    won, stayed = values == best.ravel()[places], counted & (input == best)
    # This is zero, and is added so that equals share the gradient.
    carrier = _added(where(stayed, input - old, 0), places, where(won, values - values.detach(), 0)).nan_to_num()
    return best + carrier / _added(stayed.long(), places, won.long()).clamp(min=1)


def _scattered(op: str, input: Tensor, dim: int, index: Tensor, src: Operand) -> tuple[Tensor, Tensor]:
    """The numbers of the elements to be written, and a value for each."""
    places = indexing.gathered(op, numbered(input), dim, index)
    if not isinstance(src, Tensor):
        return places, input.new_full((), src).expand(places.shape)
    if not places.numel():
        return places.ravel(), _same_type(op, input, src).ravel()[:0]
    wanted, have = places.shape or (1,), src.shape or (1,)
    if len(wanted) != len(have) or any(a > b for a, b in zip(wanted, have, strict=True)):
        raise ValueError(f"{op}: got an index of shape {index.shape}, expected it to fit within the source's {have}")
    return places, _same_type(op, input, src).reshape(have)[tuple(map(slice, wanted))].reshape(places.shape)


@export(inplace=True)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: float | None = None,
    reduce: str | None = None,
) -> Tensor:
    """Where a position is named twice, the last value wins."""
    source = value if src is None else src
    if source is None:
        raise TypeError("scatter: got nothing to write, expected `src` or `value`")
    if reduce is not None:
        option("scatter", "reduce", reduce, ("add",))
    return (put if reduce is None else _added)(input, *_scattered("scatter", input, dim, index, source))


@export(inplace=True)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _added(input, *_scattered("scatter_add", input, dim, index, src))


@export(inplace=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    option("scatter_reduce", "reduce", reduce, ("sum", "mean", "amax", "amin"))
    places, values = _scattered("scatter_reduce", input, dim, index, src)
    counts = summed_at(places, places.new_ones(()).expand(places.shape), input.shape)
    if reduce in ("amax", "amin"):
        return _extreme(input, places, values, reduce == "amax", (counts == 0) | include_self)
    total = _added(input if include_self else input.masked_fill(counts > 0, 0), places, values)
    if reduce == "sum":
        return total
    counts = (counts + include_self).clamp(min=1)
    return (total / counts if total.is_floating_point() else total // counts).to(total.dtype)


def _slices(op: str, input: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    places = numbered(input).index_select(dim, index)
    if (source.shape or (1,)) != (places.shape or (1,)):
        raise ValueError(f"{op}: got a source of shape {source.shape}, expected {places.shape}")
    return places, _same_type(op, input, source).reshape(places.shape)


@export(inplace=True)
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    places, values = _slices("index_add", input, dim, index, source)
    return _added(input, places, values if alpha == 1 else (values * alpha).to(input.dtype))


@export(inplace=True)
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return put(input, *_slices("index_copy", input, dim, index, source))


@export(inplace=True)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    places = numbered(input).index_select(dim, index)
    return input.masked_fill(put(input.new_zeros(input.shape, dtype=dtypes.bool_), places, True), value)


@export(inplace=True)
def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    places = numbered(input)[tuple(indices)]
    return (_added if accumulate else put)(input, places, _same_type("index_put", input, values).expand(places.shape))


@export(inplace=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Fills the masked positions with the first elements of `source`, in order."""
    input, mask = broadcast_tensors(input, mask)
    values = _same_type("masked_scatter", input, source).ravel()
    if not values.numel() and not mask.any():
        return input.clone()
    return where(mask, values[(mask.ravel().cumsum(0) - 1).clamp(min=0)].reshape(mask.shape), input)


@export
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not dtypes.bool_:
        raise TypeError(f"masked_select: got a mask of {mask.dtype}, expected hangsafe.bool")
    input, mask = broadcast_tensors(input, mask)
    return input[mask]


@export
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    x = input._array
    values = x.backend.to_host(x, "nonzero, whose result has no fixed shape,")
    found = creation.tensor(np.argwhere(np.atleast_1d(values) if as_tuple else values), device=input.device)
    return found.unbind(1) if as_tuple else found


@export
def argwhere(input: Tensor) -> Tensor:
    return nonzero(input)


@export
def take(input: Tensor, index: Tensor) -> Tensor:
    return input.ravel().index_select(0, index.ravel()).reshape(index.shape)


@export
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return take(input, indices).ravel()
    axis = arguments.axis_of("take_along_dim", input, dim)
    if indices.ndim != input.ndim:
        raise ValueError(f"take_along_dim: got indices of shape {indices.shape}, expected {input.ndim} dimensions")
    common = broadcast_shapes(compute.replaced(input.shape, axis, 1), compute.replaced(indices.shape, axis, 1))
    input, indices = (each.expand(compute.replaced(common, axis, -1)) for each in (input, indices))
    return input.gather(axis, indices)


@export
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if input.ndim != 1 or input.is_floating_point() or (input.numel() and input.min() < 0):
        raise ValueError(f"bincount: got {input._describe()}, expected a vector of integers, none negative")
    if weights is not None and weights.shape != input.shape:
        raise ValueError(f"bincount: got weights of shape {weights.shape}, expected {input.shape}")
    size = max(int(input.max()) + 1 if input.numel() else 0, minlength)
    if weights is None or not input.numel():
        return summed_at(input.long(), input.new_ones(input.shape, dtype=dtypes.int64), (size,))
    return summed_at(input.long(), weights if weights.dtype is dtypes.float32 else weights.double(), (size,))


@export
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    values = input.detach().ravel()
    if min == max and values.numel():
        min, max = values.min().item(), values.max().item()
    if min == max:
        min, max = min - 1, max + 1
    if bins < 1 or not -math.inf < min < max < math.inf:
        raise ValueError(f"histc: got {bins} bins from {min} to {max}, expected at least one, over a finite range")
    inside = (values >= min) & (values <= max)
    places = where(inside, (values - min) * bins / (max - min), 0).long().clamp(max=bins - 1)
    return summed_at(places, inside.long(), (bins,)).to(input.dtype)
