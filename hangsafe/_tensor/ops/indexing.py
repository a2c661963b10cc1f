"""Reading and writing by index: slices give views, and tensors of integers or bools give copies."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hangsafe._base import capturing
from hangsafe._device import compute, dtypes, layout
from hangsafe._device.array import Array
from hangsafe._device.compute import map as each
from hangsafe._device.layout import Shape
from hangsafe._tensor.aliasing import note_view
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import arguments, arithmetic, convert, creation, inplace, shapes
from hangsafe._tensor.ops.elementwise import Operand
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

Basic = list[int | slice | None]  # one entry for each axis, and None for each new one
Picks = dict[int, Tensor]  # tensors of positions, by axis of the view that the basic entries give


def _as_tensor(entry: Any, x: Array) -> Tensor:
    if not isinstance(entry, Tensor):
        entry = creation.tensor(entry, dtypes.int64 if isinstance(entry, list) and not entry else None)
    if entry.dtype.is_floating_point:
        raise IndexError(f"index: got an index of {entry.dtype}, expected integers or bools")
    if entry.is_cuda:
        arguments.same_device("index", x, entry._array)
    return convert.cast(entry, dtypes.bool_) if entry.dtype is dtypes.uint8 else entry  # a mask, as in PyTorch


def _as_entry(entry: Any, x: Array) -> Any:
    """A 0-d integer tensor counts as a number, and so gives a view, except where a captured step could not read it."""
    index = _as_tensor(entry, x)
    return index if index.shape or _is_mask(index) or capturing.thread.step is not None else int(index)


def _entries(x: Array, key: Any) -> list[Any]:
    """The key with its ellipsis spelt out."""
    entries = [
        _as_entry(entry, x) if isinstance(entry, Tensor | list | tuple | range | np.ndarray | bool) else entry
        for entry in (key if isinstance(key, tuple) else (key,))
    ]
    used = sum(_width(entry) for entry in entries)
    gaps = [position for position, entry in enumerate(entries) if entry is Ellipsis] or [len(entries)]
    if used > len(x.shape) or len(gaps) > 1:
        raise IndexError(
            f"index: got {used} indices for shape {x.shape}, expected at most {len(x.shape)} and one '...'"
        )
    entries[gaps[0] : gaps[0] + 1] = [slice(None)] * (len(x.shape) - used)
    return entries


def _is_mask(entry: object) -> bool:
    return isinstance(entry, Tensor) and entry.dtype is dtypes.bool_


def _width(entry: Any) -> int:
    return 0 if entry is None or entry is Ellipsis else len(entry.shape) if _is_mask(entry) else 1


def _parse(x: Array, entries: Sequence[Any]) -> tuple[Basic, Picks]:
    basic: Basic = []
    picks: Picks = {}
    axis = kept = 0
    for entry in entries:
        if isinstance(entry, Tensor):
            positions = _positions(entry, x.shape[axis : axis + _width(entry)]) if _is_mask(entry) else [entry]
            for index in positions:
                picks[kept] = convert.moved(index, x.backend, dtypes.int64)
                basic.append(slice(None) if _width(entry) else None)
                kept += 1
        elif entry is None or isinstance(entry, slice):
            basic.append(entry if entry is None else _span(entry, x.shape[axis]))
            kept += 1
        elif isinstance(entry, int | np.integer):
            if not -x.shape[axis] <= entry < x.shape[axis]:
                raise IndexError(f"index: got {entry} for dimension {axis}, which has size {x.shape[axis]}")
            basic.append(int(entry) % x.shape[axis])
        else:
            raise IndexError(f"index: got {entry!r}, expected an integer, a slice, None, '...', a list or a tensor")
        axis += _width(entry)
    return basic, picks


def _span(entry: slice, size: int) -> slice:
    start, stop, step = entry.indices(size)
    if step < 0:
        raise ValueError(f"index: got a step of {step}, expected a positive one. Reverse with .flip().")
    return slice(start, stop, step)


def _positions(mask: Tensor, shape: Shape) -> list[Tensor]:
    if mask.shape != shape:
        raise IndexError(f"index: got a mask of shape {mask.shape}, expected {shape}")
    values = mask._array.backend.to_host(mask._array, "indexing by a mask, whose result has no fixed shape,")
    return [creation.tensor(positions) for positions in np.nonzero(np.atleast_1d(values))]


def _window(x: Array, basic: Basic) -> Array:
    shape, strides, offset = [], [], 0
    axes = zip(x.shape, x.strides, strict=True)
    for entry in basic:
        size, stride = (1, 1) if entry is None else next(axes)
        if isinstance(entry, int):
            offset += entry * stride
        else:
            span = range(size)[entry or slice(None)]
            shape.append(len(span))
            strides.append(stride * span.step)
            offset += span.start * stride
    return x.view(tuple(shape), tuple(strides), 0 if 0 in shape else offset)


def _sliced(input: Tensor, basic: Basic) -> Tensor:
    x = input._array
    shape, strides = x.shape, layout.dense_like(x.shape, x.strides)

    def rule(grad: Array, needs: Sequence[bool]) -> tuple[Array]:
        whole = compute.full(grad.backend, shape, 0, grad.dtype, strides)
        compute.write(_window(whole, basic), grad)
        return (whole,)

    return note_view(input, result("slice", _window(x, basic), (input,), rule))


def _gathered(op: str, input: Tensor, axis: int, index: Array) -> Tensor:
    x = input._array
    size = x.shape[axis]

    def rule(grad: Array, needs: Sequence[bool], index: Array) -> tuple[Array]:
        return (grad.backend.scatter_add(grad, axis, index, size),)

    return result(op, x.backend.gather(x, axis, index), (input,), rule, (index,))


def _take(op: str, input: Tensor, axis: int, index: Array) -> Tensor:
    """Replaces an axis by those of `index`."""
    before = input.shape
    flat = compute.reshape(index, (math.prod(index.shape),))
    shape = compute.replaced(before, axis, flat.shape[0])
    out = _gathered(op, input, axis, flat.view(shape, compute.replaced((0,) * len(shape), axis, flat.strides[0])))
    if len(index.shape) == 1:
        return out
    return shapes.reshaped(out, (*before[:axis], *index.shape, *before[axis + 1 :]))


def _picked(input: Tensor, picks: Picks) -> Tensor:
    axes, shape = list(picks), input.shape
    for index in picks.values():
        index._guard()
    if len(axes) == 1:
        return _take("index", input, axes[0], picks[axes[0]]._array)
    if compute.broadcast(*[index.shape for index in picks.values()]) is None:
        found = " and ".join(str(index.shape) for index in picks.values())
        raise IndexError(f"index: got index tensors of shapes {found}, expected shapes that broadcast together")

    # The indexed axes merge into one: in place if they are neighbours, else at the front, as in NumPy.
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    rest = [axis for axis in range(len(shape)) if axis not in picks]
    total = math.prod(shape[axis] for axis in axes)
    merged = shapes.reshaped(
        shapes.permute(input, rest[:first] + axes + rest[first:]),
        (*[shape[axis] for axis in rest[:first]], total, *[shape[axis] for axis in rest[first:]]),
    )
    flat: Any = 0
    outside: Any = False
    for axis, index in picks.items():
        size = shape[axis]
        outside = (index >= size) | (index < -size) | outside
        flat = index % max(size, 1) + flat * size
    return _take("index", merged, first, compute.where(outside._array, total, flat._array, dtypes.int64))


def getitem(self: Tensor, key: Any) -> Tensor:
    x = self._array
    if (
        isinstance(key, Tensor)
        and key.dtype is dtypes.int64
        and x.shape
        and key.shape
        and key._array.backend is x.backend
    ):
        return _picked(self, {0: key})
    basic, picks = _parse(x, _entries(x, key))
    view = _sliced(self, basic)
    return _picked(view, picks) if picks else view


def iterate(self: Tensor) -> Iterator[Tensor]:
    return (getitem(self, position) for position in range(len(self)))


def setitem(self: Tensor, key: Any, value: Any) -> None:
    x = self._array
    if isinstance(value, list | tuple | np.ndarray):
        value = creation.tensor(value, x.dtype)
    if not isinstance(value, Tensor):
        value = creation.fill_value("setitem", value, x.dtype)
    entries = _entries(x, key)
    if (not isinstance(value, Tensor) or not value.shape) and entries and _is_mask(entries[0]):
        mask = entries[0]
        if mask.shape == x.shape[: mask.ndim] and all(_is_whole(entry) for entry in entries[1:]):
            mask = shapes.reshaped(mask, mask.shape + (1,) * (len(x.shape) - mask.ndim))
            inplace.update("setitem", self, arithmetic.masked_fill, convert.moved(mask, x.backend, mask.dtype), value)
            return
    basic, picks = _parse(x, entries)
    if picks:
        inplace.update("setitem", self, lambda old, new: _with_picks(old, basic, picks, new), value)
    elif inplace.needs_history(self, value) and x.dtype.is_floating_point:
        inplace.update("setitem", self, lambda old, new: _with_window(old, basic, new), value)
    else:
        view = _sliced(self, basic)
        inplace.assign("setitem", view, _fitted(value, view._array.shape, x))


def _is_whole(entry: object) -> bool:
    return isinstance(entry, slice) and entry == slice(None)


def _fitted(value: Any, shape: Shape, like: Array) -> Any:
    if not isinstance(value, Tensor):
        return value
    extra = len(value.shape) - len(shape)
    if extra > 0 and math.prod(value.shape[:extra]) == 1:
        value = shapes.reshaped(value, value.shape[extra:])
    if not compute.broadcasts_to(value.shape, shape):
        raise ValueError(f"setitem: got a value of shape {value.shape}, expected one that broadcasts to {shape}")
    return convert.moved(value, like.backend, like.dtype)


def _with_window(old: Tensor, basic: Basic, value: Any) -> Tensor:
    out = compute.copy(old._array)
    window = _window(out, basic)
    value = _fitted(value, window.shape, out)
    compute.write(window, value._array if isinstance(value, Tensor) else value)

    def rule(grad: Array, needs: Sequence[bool]) -> tuple[Array | None, Array]:
        rest = None
        if needs[0]:
            rest = compute.copy(grad)
            compute.write(_window(rest, basic), 0)
        return rest, _window(grad, basic)

    return result("setitem", out, (old, value if isinstance(value, Tensor) else None), rule)


def _with_picks(old: Tensor, basic: Basic, picks: Picks, value: Any) -> Tensor:
    places = _picked(Tensor(_window(numbered(old)._array, basic)), picks)
    return put(old, places, _fitted(value, places.shape, old._array))


def numbered(input: Tensor) -> Tensor:
    """In place of each element, its number in row-major order."""
    return Tensor(compute.reshape(input._array.backend.count_up(input.numel()), input.shape))


def _flat(x: Array) -> Array:
    return compute.reshape(x, (math.prod(x.shape),))


def _read_at(x: Array, places: Array) -> Array:
    return compute.reshape(x.backend.gather(_flat(x), 0, _flat(places)), places.shape)


def put(old: Tensor, places: Tensor, value: Operand) -> Tensor:
    """`old`, with `value` in the elements whose numbers are `places`. Where one comes twice, the last value wins."""
    x, targets = old._array, places._array
    writers = compute.reshape(x.backend.last_mentions(_flat(targets), old.numel()), x.shape)
    written = each("ge", writers, 0)
    if not isinstance(value, Tensor):
        return arithmetic.masked_fill(old, Tensor(written), value)
    new = _read_at(compute.expand(value._array, places.shape), writers) if places.numel() else 0

    def rule(grad: Array, needs: Sequence[bool], written: Array, targets: Array) -> tuple[Array | None, ...]:
        # As in PyTorch, a value that was overwritten gets the gradient too.
        return compute.where(written, 0, grad, grad.dtype) if needs[0] else None, _read_at(grad, targets) if needs[
            1
        ] else None

    return result("put", compute.where(written, new, x, x.dtype), (old, value), rule, (written, targets))


def summed_at(places: Tensor, values: Tensor, shape: Shape) -> Tensor:
    """Zeros of `shape`, plus each of `values` in the element whose number is at the same position of `places`."""
    x, targets = values._array, places._array
    out = compute.reshape(x.backend.scatter_add(_flat(x), 0, _flat(targets), math.prod(shape)), shape)
    return result("scatter_add", out, (values,), lambda grad, needs, at: (_read_at(grad, at),), (targets,))


def no_wrapping(index: Tensor, size: int) -> Tensor:
    """Turns negative positions into ones that a lookup refuses, as it would count them from the end."""
    return arithmetic.where(index < 0, index - size, index)


def _checked_index(op: str, input: Tensor, index: Tensor) -> Tensor:
    arguments.same_device(op, input._array, index._array)
    if index.dtype not in (dtypes.int64, dtypes.int32) and index.numel():
        raise TypeError(f"{op}: got an index of {index.dtype}, expected hangsafe.int64")
    index._guard()
    return convert.cast(index, dtypes.int64)


def looked_up(op: str, table: Tensor, index: Tensor) -> Tensor:
    """The rows of `table` that `index` names, counting only from the front."""
    try:
        return _take(op, table, 0, no_wrapping(_checked_index(op, table, index), len(table))._array)
    except IndexError:
        found = f"{index.min().item()} to {index.max().item()}"
        raise IndexError(f"{op}: got indices from {found}, expected 0 to {len(table) - 1}") from None


def gathered(op: str, input: Tensor, dim: int, index: Tensor) -> Tensor:
    index, axis = _checked_index(op, input, index), arguments.axis(op, dim, input.ndim)
    if not index.numel():
        return input.reshape(input.numel())[:0].reshape(index.shape)
    if not input.shape or not index.shape:
        return gathered(op, input.reshape(input.shape or 1), axis, index.reshape(index.shape or 1)).reshape(index.shape)
    wanted = compute.replaced(index.shape, axis, input.shape[axis])
    if index.ndim != input.ndim or any(a > b for a, b in zip(wanted, input.shape, strict=True)):
        raise ValueError(
            f"{op}: got an index of shape {index.shape}, expected it to fit within {input.shape} except in "
            f"dimension {axis}"
        )
    if wanted != input.shape:
        input = _sliced(input, [slice(size) for size in wanted])
    return _gathered(op, input, axis, index._array)


@export
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return gathered("gather", input, dim, index)


@export
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    index, axis = _checked_index("index_select", input, index), arguments.axis("index_select", dim, input.ndim)
    if index.ndim > 1:
        raise ValueError(f"index_select: got an index of shape {index.shape}, expected one dimension")
    if not input.shape:
        return gathered("index_select", input, 0, index).squeeze(0)
    return _take("index_select", input, axis, _flat(index._array))
