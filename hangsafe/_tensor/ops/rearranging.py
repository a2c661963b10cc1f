"""Ops that move elements about without changing them, beyond the basic views in `shapes`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from hangsafe._base.checks import option
from hangsafe._device import compute
from hangsafe._device.array import Array
from hangsafe._device.backends import DeviceLike
from hangsafe._device.dtypes import DType, int64
from hangsafe._device.layout import Shape
from hangsafe._tensor.aliasing import note_view
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import arguments, convert, creation, shapes
from hangsafe._tensor.ops.arguments import Dims
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


@export("Tensor")
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    return self.reshape(other.shape)


@export
def ravel(input: Tensor) -> Tensor:
    return input.reshape(input.numel())


@export
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    axis = arguments.axis_of("unflatten", input, dim)
    parts = shapes.inferred("unflatten", input.shape[axis : axis + 1], sizes)
    return input.reshape(*input.shape[:axis], *parts, *input.shape[axis + 1 :])


@export(aliases="moveaxis")
def movedim(input: Tensor, source: Dims, destination: Dims) -> Tensor:
    rank = input.ndim
    sources, places = (
        [arguments.axis("movedim", dim, rank) for dim in arguments.integers("movedim", "dim", dims)]
        for dims in (source, destination)
    )
    if not len(sources) == len(places) == len(set(sources)) == len(set(places)):
        raise ValueError(f"movedim: got {source} and {destination}, expected as many of each, and none twice")
    order = [axis for axis in range(rank) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return input.permute(order[:rank])


@export
def select(input: Tensor, dim: int, index: int) -> Tensor:
    return input[
        (slice(None),) * arguments.axis_of("select", input, dim) + (arguments.integer("select", "index", index),)
    ]


@export
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    return input.expand(size)


@export("hs")
def broadcast_shapes(*sizes: Dims) -> Shape:
    given = [arguments.sizes("broadcast_shapes", size) for size in sizes]
    shape = compute.broadcast((), *given)
    if shape is None:
        raise ValueError(f"broadcast_shapes: got {given}, expected sizes that are equal or 1, counted from the right")
    return shape


@export("hs")
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = broadcast_shapes(*[tensor.shape for tensor in tensors])
    return tuple(tensor.expand(shape) for tensor in tensors)


def _listed(tensors: Sequence[Any]) -> Sequence[Tensor]:
    """Accepts both `f(a, b)` and `f([a, b])`."""
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], tuple | list) else tensors


def _at_least(tensors: Sequence[Any], shape_for: Callable[[Shape], Shape]) -> Any:
    out = tuple(tensor.reshape(shape_for(tensor.shape)) for tensor in _listed(tensors))
    return out[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else out


@export("hs")
def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    return _at_least(tensors, lambda shape: shape or (1,))


@export("hs")
def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    return _at_least(tensors, lambda shape: (1,) * (2 - len(shape)) + shape)


@export("hs")
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    rows = atleast_1d(tensors)
    return shapes.cat(rows, 0 if not rows or rows[0].ndim == 1 else 1)


@export("hs")
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return shapes.cat(atleast_2d(tensors))


@export("hs")
def atleast_3d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    return _at_least(tensors, lambda shape: shape if len(shape) > 2 else (*(1, 1, *shape)[-2:], 1))


@export("hs")
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return shapes.cat(atleast_3d(tensors), 2)


@export
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    return input.split(list(split_sizes), dim)


@export("hs")
def block_diag(*tensors: Tensor) -> Tensor:
    blocks = atleast_2d(tensors)
    if not blocks or any(block.ndim > 2 for block in blocks):
        raise ValueError(f"block_diag: got shapes {[each.shape for each in tensors]}, expected some matrices")
    rows = [
        [block if other == own else block.new_zeros(len(block), beside.shape[1]) for other, beside in enumerate(blocks)]
        for own, block in enumerate(blocks)
    ]
    return shapes.cat([shapes.cat(row, 1) for row in rows])


@export("hs")
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return shapes.cat([each if each.ndim > 1 else each.reshape(each.numel(), 1) for each in tensors], 1)


@export
def tensor_split(input: Tensor, indices_or_sections: Dims | Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    axis = arguments.axis_of("tensor_split", input, dim)
    cuts: Any = indices_or_sections.tolist() if isinstance(indices_or_sections, Tensor) else indices_or_sections
    if not isinstance(cuts, tuple | list):
        if arguments.integer("tensor_split", "sections", cuts) < 1:
            raise ValueError(f"tensor_split: got {cuts} sections, expected at least 1")
        size, longer = divmod(input.shape[axis], cuts)
        cuts = [part * size + min(part, longer) for part in range(1, cuts)]
    return tuple(input[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise([0, *cuts, None]))


@export("hs")
def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str | None = None) -> tuple[Tensor, ...]:
    option("meshgrid", "indexing", indexing or "ij", ("ij", "xy"))
    lines = _listed(tensors)
    if not lines or any(line.ndim > 1 for line in lines):
        raise ValueError(f"meshgrid: got shapes {[line.shape for line in lines]}, expected some vectors")
    axes = list(range(len(lines)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    ones = (1,) * len(lines)
    return broadcast_tensors(
        *[line.reshape(compute.replaced(ones, axis, line.numel())) for line, axis in zip(lines, axes, strict=True)]
    )


@export("hs")
def cartesian_prod(*tensors: Tensor) -> Tensor:
    return tensors[0] if len(tensors) == 1 else shapes.stack([ravel(grid) for grid in meshgrid(*tensors)], 1)


@export
def tile(input: Tensor, *repeats: Dims, dims: Dims | None = None) -> Tensor:
    counts = arguments.sizes("tile", repeats if dims is None else dims)
    return input.repeat((1,) * (input.ndim - len(counts)) + counts)


@export
def roll(input: Tensor, shifts: Dims, dims: Dims | None = None) -> Tensor:
    steps = arguments.integers("roll", "shifts", shifts)
    axes = () if dims is None else arguments.integers("roll", "dims", dims)
    if not axes and len(steps) == 1:
        return roll(ravel(input), steps, 0).reshape(input.shape)
    if len(axes) != len(steps) or not steps:
        raise ValueError(f"roll: got shifts={shifts} and dims={dims}, expected one shift for each dimension")
    for step, dim in zip(steps, axes, strict=True):
        size = input.shape[arguments.axis_of("roll", input, dim)]
        wrapped = step % max(size, 1)
        input = shapes.cat(input.split([size - wrapped, wrapped], dim)[::-1], dim)
    return input


@export
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    if len(arguments.axes("rot90", dims, input.ndim)) != 2 or len(dims) != 2:
        raise ValueError(f"rot90: got dims={dims}, expected two dimensions of shape {input.shape}")
    flipped = input.flip([(), dims[1:], dims, dims[:1]][k % 4])
    return flipped.transpose(*dims) if k % 2 else flipped


@export
def fliplr(input: Tensor) -> Tensor:
    return input.flip(1)


@export
def flipud(input: Tensor) -> Tensor:
    return input.flip(arguments.axis_of("flipud", input, 0))


def _strided(op: str, input: Tensor, arrange: Callable[[Array], Array]) -> Tensor:
    """A view that may skip or repeat elements. Its gradient finds them by arranging their numbers in the same way."""
    shape, count = input.shape, input.numel()

    def rule(grad: Array, needs: Sequence[bool]) -> tuple[Array]:
        places, flat = arrange(compute.reshape(grad.backend.count_up(count), shape)), (math.prod(grad.shape),)
        total = grad.backend.scatter_add(compute.reshape(grad, flat), 0, compute.reshape(places, flat), count)
        return (compute.reshape(total, shape),)

    return note_view(input, result(op, arrange(input._array), (input,), rule))


@export("Tensor")
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Windows of `size` elements, `step` apart, along a new last dimension."""
    axis = arguments.axis("unfold", dimension, self.ndim)
    if not self.shape:
        return unfold(self.reshape(1), 0, size, step)[0]
    if not 0 <= size <= self.shape[axis] or step < 1:
        raise ValueError(
            f"unfold: got size={size} and step={step}, expected a size of up to {self.shape[axis]} and a positive step"
        )
    shape = (*compute.replaced(self.shape, axis, (self.shape[axis] - size) // step + 1), size)
    return _strided(
        "unfold",
        self,
        lambda x: x.view(shape, (*compute.replaced(x.strides, axis, x.strides[axis] * step), x.strides[axis])),
    )


@export
def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    """Only within a contiguous tensor, since other layouts may not be PyTorch's."""
    shape, strides = arguments.sizes("as_strided", size), arguments.sizes("as_strided", stride)
    if not input.is_contiguous():
        raise ValueError("as_strided: got a tensor that is not row-major in memory. Call .contiguous() first.")
    reach = sum((size - 1) * step for size, step in zip(shape, strides, strict=False))
    if len(shape) != len(strides) or (0 not in shape and reach >= input.numel()):
        raise ValueError(f"as_strided: got size {shape} and stride {strides}, expected a view within {input.shape}")
    return _strided("as_strided", input, lambda x: x.view(shape, strides))


@export
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    matrices = movedim(input, (dim1, dim2), (-2, -1))
    matrices = matrices[..., max(-offset, 0) :, max(offset, 0) :]
    shape = (*matrices.shape[:-2], min(matrices.shape[-2:]))
    return _strided("diagonal", matrices, lambda x: x.view(shape, (*x.strides[:-2], sum(x.strides[-2:]))))


def _above_diagonal(op: str, input: Tensor) -> Tensor:
    """How far to the right of the diagonal each element of a matrix is."""
    if input.ndim < 2:
        raise ValueError(f"{op}: got shape {input.shape}, expected at least two dimensions")
    rows, columns = (creation.arange(size, device=input.device) for size in input.shape[-2:])
    return columns - rows.unsqueeze(1)


@export(inplace=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill(_above_diagonal("tril", input) > diagonal, 0)


@export(inplace=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill(_above_diagonal("triu", input) < diagonal, 0)


@export("hs")
def tril_indices(row: int, col: int, offset: int = 0, *, dtype: DType = int64, device: DeviceLike = None) -> Tensor:
    return tril(creation.ones(row, col), offset).nonzero().t().to(device=device, dtype=dtype)


@export("hs")
def triu_indices(row: int, col: int, offset: int = 0, *, dtype: DType = int64, device: DeviceLike = None) -> Tensor:
    return triu(creation.ones(row, col), offset).nonzero().t().to(device=device, dtype=dtype)


@export("Tensor")
def fill_diagonal_(self: Tensor, fill_value: float) -> Tensor:
    if self.ndim != 2:
        raise ValueError(f"fill_diagonal_: got shape {self.shape}, expected a matrix")
    return self.masked_fill_(_above_diagonal("fill_diagonal_", self) == 0, fill_value)


@export
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    size = input.shape[arguments.axis_of("diag_embed", input, -1)] + abs(offset)
    margin = input.new_zeros(*input.shape[:-1], abs(offset))
    columns = shapes.cat([margin, input] if offset > 0 else [input, margin], -1)
    matrices = columns.unsqueeze(-2).expand(*input.shape[:-1], size, size)
    return movedim(matrices.masked_fill(_above_diagonal("diag_embed", matrices) != offset, 0), (-2, -1), (dim1, dim2))


@export
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    if input.ndim not in (1, 2):
        raise ValueError(f"diag: got shape {input.shape}, expected a vector or a matrix")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


def _copied(view: Tensor, *shape: int) -> Tensor:
    """A `reshape` that never shares memory."""
    return view.clone(memory_format=convert.contiguous_format).reshape(shape)


@export("hs F")
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    side = upscale_factor
    if input.ndim < 3 or side < 1 or input.shape[-3] % side**2:
        raise ValueError(f"pixel_shuffle: got shape {input.shape}, expected (..., C * {side} * {side}, H, W)")
    *batch, channels, height, width = input.shape
    blocks = input.reshape(*batch, channels // side**2, side, side, height, width)
    return _copied(movedim(blocks, (-4, -3), (-3, -1)), *batch, channels // side**2, height * side, width * side)


@export("hs F")
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    side = downscale_factor
    if input.ndim < 3 or side < 1 or input.shape[-2] % side or input.shape[-1] % side:
        raise ValueError(f"pixel_unshuffle: got shape {input.shape}, expected (..., C, H * {side}, W * {side})")
    *batch, channels, height, width = input.shape
    blocks = input.reshape(*batch, channels, height // side, side, width // side, side)
    return _copied(movedim(blocks, (-3, -1), (-4, -3)), *batch, channels * side**2, height // side, width // side)


@export("hs F")
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    if input.ndim < 3 or groups < 1 or input.shape[1] % groups:
        raise ValueError(f"channel_shuffle: got shape {input.shape}, expected (N, C * {groups}, ...)")
    return _copied(unflatten(input, 1, (groups, input.shape[1] // groups)).transpose(1, 2), *input.shape)
