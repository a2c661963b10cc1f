"""Views, and ops that join and split tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from hangsafe._device import compute, dtypes, layout
from hangsafe._device.array import Array
from hangsafe._device.layout import Shape
from hangsafe._tensor.aliasing import note_view
from hangsafe._tensor.graph import pass_through, result
from hangsafe._tensor.mirrors import note_false_view
from hangsafe._tensor.ops import arguments, convert
from hangsafe._tensor.ops.arguments import Dims
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


@export("Tensor")
def size(self: Tensor, dim: int | None = None) -> Any:
    return self.shape if dim is None else self.shape[arguments.axis("size", dim, len(self.shape))]


@export("Tensor")
def stride(self: Tensor, dim: int | None = None) -> Any:
    strides = self._array.strides
    return strides if dim is None else strides[arguments.axis("stride", dim, len(strides))]


def reshaped(input: Tensor, shape: Shape, op: str = "reshape") -> Tensor:
    x = input._array
    before = x.shape
    y = compute.reshape(x, shape)
    out = result(op, y, (input,), lambda grad, needs: (compute.reshape(grad, before),))
    if y.storage is x.storage:
        return note_view(input, out)
    return note_false_view(input, out, op == "view")


def inferred(op: str, before: Shape, given: Any) -> Shape:
    shape = arguments.integers(op, "shape", given)
    count, known = math.prod(before), math.prod(size for size in shape if size != -1)
    found = shape
    if shape.count(-1) == 1 and known > 0:
        found = compute.replaced(shape, shape.index(-1), count // known)
    if math.prod(found) != count or any(size < 0 for size in found):
        raise ValueError(f"{op}: got shape {shape}, expected one with the {count} elements of {before}")
    return found


@export
def reshape(input: Tensor, *sizes: Dims, shape: Dims | None = None) -> Tensor:
    return reshaped(input, inferred("reshape", input._array.shape, sizes if shape is None else shape))


@export("Tensor")
def view(self: Tensor, *shape: Dims) -> Tensor:
    return reshaped(self, inferred("view", self._array.shape, shape), "view")


@export("Tensor")
def view_as(self: Tensor, other: Tensor) -> Tensor:
    return view(self, other.shape)


@export
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input._array.shape
    start, end = (arguments.axis("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
    if start > end:
        raise ValueError(f"flatten: got start_dim={start_dim} and end_dim={end_dim}, expected the start first")
    if shape and start == end:
        return input
    return reshaped(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@export
def squeeze(input: Tensor, dim: Dims | None = None) -> Tensor:
    shape = input._array.shape
    axes = () if dim in ((), []) else arguments.axes("squeeze", dim, len(shape))
    return reshaped(input, tuple(size for axis, size in enumerate(shape) if size != 1 or axis not in axes))


@export
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    shape = input._array.shape
    axis = arguments.axis("unsqueeze", dim, len(shape) + 1)
    return reshaped(input, (*shape[:axis], 1, *shape[axis:]))


@export
def permute(input: Tensor, *axes: Dims, dims: Dims | None = None) -> Tensor:
    x = input._array
    given = arguments.integers("permute", "dims", axes if dims is None else dims)
    order = [arguments.axis("permute", dim, len(x.shape)) for dim in given]
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"permute: got dims {given}, expected each dimension of shape {x.shape} once")
    back = sorted(range(len(order)), key=order.__getitem__)
    out = result("permute", compute.permute(x, order), (input,), lambda grad, needs: (compute.permute(grad, back),))
    return note_view(input, out)


@export(aliases="swapaxes swapdims")
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(len(input._array.shape)))
    first, second = (arguments.axis("transpose", dim, len(order)) for dim in (dim0, dim1))
    if order:
        order[first], order[second] = second, first
    return permute(input, order)


@export
def t(input: Tensor) -> Tensor:
    if len(input.shape) > 2:
        raise ValueError(f"t: got shape {input.shape}, expected at most 2 dimensions. Use .transpose() or .permute().")
    return transpose(input, 0, -1)


def reverse_axes(input: Tensor) -> Tensor:
    return permute(input, list(reversed(range(len(input.shape)))))


@export("Tensor")
def expand(self: Tensor, *sizes: Dims) -> Tensor:
    x = self._array
    given = arguments.integers("expand", "sizes", sizes)
    extra = len(given) - len(x.shape)
    shape = tuple(x.shape[axis - extra] if n == -1 and 0 <= extra <= axis else n for axis, n in enumerate(given))
    if any(size < 0 for size in shape) or not compute.broadcasts_to(x.shape, shape):
        raise ValueError(f"expand: got sizes {given}, expected ones that shape {x.shape} broadcasts to")
    return note_view(self, result("expand", compute.expand(x, shape), (self,), pass_through))


@export("Tensor")
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    return expand(self, other.shape)


@export("Tensor")
def repeat(self: Tensor, *repeats: Dims) -> Tensor:
    counts = arguments.sizes("repeat", repeats)
    if len(counts) < len(self.shape):
        raise ValueError(f"repeat: got {len(counts)} counts, expected one for each dimension of shape {self.shape}")
    pairs = list(zip(counts, (1,) * (len(counts) - len(self.shape)) + self.shape, strict=True))
    spread = expand(reshape(self, [n for _, size in pairs for n in (1, size)]), [n for pair in pairs for n in pair])
    tiled = convert.clone(spread, memory_format=convert.contiguous_format)
    return reshape(tiled, [count * size for count, size in pairs])


@export
def flip(input: Tensor, *axes: Dims, dims: Dims | None = None) -> Tensor:
    x = input._array
    given = arguments.integers("flip", "dims", axes if dims is None else dims)
    flipped = arguments.axes("flip", given, len(x.shape)) if given else ()
    return result("flip", _flip(x, flipped), (input,), lambda grad, needs: (_flip(grad, flipped),))


def _flip(x: Array, axes: Shape) -> Array:
    if not axes:
        return compute.copy(x)
    for axis in axes:
        index = compute.map("sub", x.shape[axis] - 1, x.backend.count_up(x.shape[axis]))
        x = x.backend.gather(x, axis, index.view(x.shape, compute.replaced((0,) * len(x.shape), axis, 1)))
    return x


@export
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    x = input._array
    axis = arguments.axis_of("narrow", input, dim)
    first = arguments.integer("narrow", "start", start) + (x.shape[axis] if start < 0 else 0)
    length = arguments.integer("narrow", "length", length)
    if not 0 <= first <= first + length <= x.shape[axis]:
        raise IndexError(f"narrow: got start={start} and length={length}, expected a range within {x.shape[axis]}")
    shape, strides = x.shape, layout.dense_like(x.shape, x.strides)

    def rule(grad: Array, needs: Sequence[bool]) -> tuple[Array]:
        whole = compute.full(grad.backend, shape, 0, grad.dtype, strides)
        compute.write(compute.narrow(whole, axis, first, length), grad)
        return (whole,)

    return note_view(input, result("narrow", compute.narrow(x, axis, first, length), (input,), rule))


@export
def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    total = _length("split", tensor, dim)
    lengths = arguments.sizes("split", split_size_or_sections)
    if not isinstance(split_size_or_sections, tuple | list) and lengths[0]:
        lengths = tuple(min(lengths[0], total - start) for start in range(0, max(total, 1), lengths[0]))
    if sum(lengths) != total:
        raise ValueError(f"split: got sizes {lengths}, expected them to add up to {total}")
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(narrow(tensor, dim, start, length) for length, start in zip(lengths, starts, strict=False))


@export
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    if arguments.integer("chunk", "chunks", chunks) < 1:
        raise ValueError(f"chunk: got chunks={chunks}, expected at least 1")
    total = _length("chunk", input, dim)
    return split(input, -(-total // chunks) if total else [0] * chunks, dim)


@export
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(squeeze(narrow(input, dim, start, 1), dim) for start in range(_length("unbind", input, dim)))


def _length(op: str, input: Tensor, dim: int) -> int:
    return input.shape[arguments.axis_of(op, input, dim)]


def _arrays_of(op: str, tensors: Sequence[Tensor]) -> list[Array]:
    if not isinstance(tensors, tuple | list):
        raise TypeError(f"{op}: got {type(tensors).__name__}, expected a list or tuple of tensors")
    if not tensors:
        raise ValueError(f"{op}: got no tensors, expected at least one")
    arrays = [tensor._array for tensor in tensors]
    arguments.same_device(op, *arrays)
    return arrays


@export("hs", aliases="concat concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = dtypes.bool_
    for array in _arrays_of("cat", tensors):
        dtype = dtypes.promote(dtype, array.dtype)
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors  # `hs.tensor([])` joins any shape
    arrays = [tensor._array for tensor in tensors]
    _length("cat", tensors[0], dim)
    first = arrays[0].shape
    axis = arguments.axis("cat", dim, len(first))
    for position, array in enumerate(arrays):
        if len(array.shape) != len(first) or compute.replaced(array.shape, axis, first[axis]) != first:
            raise ValueError(
                f"cat: got shape {array.shape} at position {position}, expected it to match {first} except in "
                f"dimension {axis}"
            )
    lengths = [array.shape[axis] for array in arrays]
    places = list(zip(itertools.accumulate(lengths, initial=0), lengths, strict=False))
    shape = compute.replaced(first, axis, sum(lengths))
    images = len(shape) == 4 and all(
        layout.same_layout(array.shape, array.strides, layout.channels_last(array.shape)) for array in arrays
    )
    images = images and not all(convert.is_contiguous(tensor) for tensor in tensors)
    out = arrays[0].backend.empty(shape, dtype, layout.channels_last(shape) if images else None)
    for array, place in zip(arrays, places, strict=True):
        compute.write(compute.narrow(out, axis, *place), array)
    return result("cat", out, tensors, lambda grad, needs: [compute.narrow(grad, axis, *place) for place in places])


@export("hs")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    arrays = _arrays_of("stack", tensors)
    for position, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ValueError(f"stack: got shape {array.shape} at position {position}, expected {arrays[0].shape}")
    axis = arguments.axis("stack", dim, len(arrays[0].shape) + 1)
    return cat([unsqueeze(tensor, axis) for tensor in tensors], axis)
