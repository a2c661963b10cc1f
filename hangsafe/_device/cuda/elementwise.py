"""Elementwise ops, and the copies that put an array into the layout that a kernel needs."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from hangsafe._device import dtypes, layout
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.kernel import Kernel, blocks_for, kernel
from hangsafe._device.dtypes import DType
from hangsafe._device.elementwise import COMPARISONS
from hangsafe._device.interface import Scalar
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend
    from hangsafe._device.cuda.stream import Queue

ALIGNMENT = 16
_REALS, _INTEGERS = struct.Struct("3d"), struct.Struct("3q")
_QUICK = frozenset({"sigmoid", "silu", "gelu", "gelu_tanh", "silu_backward", "gelu_backward", "gelu_tanh_backward"})
_Operand = tuple[DType, Shape, Shape, bool]  # type, shape, strides, and whether it is aligned


class _Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    packs: int
    layout: bytes


def kernel_op(op: str, dtype: DType) -> str:
    """The op's name in ops.cuh, which has quicker forms of some for 16-bit results."""
    return f"quick_{op}" if op in _QUICK and dtype.itemsize == 2 else op


def collapse(shape: Shape, all_strides: Sequence[Shape], order: Sequence[int]) -> list[list[int]]:
    """The fewest axes that walk the same elements, innermost first: each is a size and every array's stride."""
    axes: list[list[int]] = []
    for axis in reversed(order):
        if shape[axis] == 1:
            continue
        strides = [strides[axis] for strides in all_strides]
        if axes and all(outer == inner * axes[-1][0] for outer, inner in zip(strides, axes[-1][1:], strict=True)):
            axes[-1][0] *= shape[axis]
        else:
            axes.append([shape[axis], *strides])
    return axes or [[1] + [0] * len(all_strides)]


def pad_rank(axes: list[list[int]]) -> tuple[int, bytes]:
    """Rounds the rank up, so that fewer kernels are compiled, and packs a row of sizes and one for each array."""
    rank = 1 << (len(axes) - 1).bit_length()
    padded = axes + [[1] + [0] * (len(axes[0]) - 1)] * (rank - len(axes))
    numbers = [number for row in zip(*padded, strict=True) for number in row]
    return rank, struct.pack(f"{len(numbers)}q", *numbers)


@lru_cache(maxsize=4096)
def _plan(op: str, working: DType, operands: tuple[_Operand | None, ...]) -> _Plan:
    """`operands` are the three inputs, with None for a number, and then the output."""
    assert operands[3]
    shape, out_strides = operands[3][1:3]
    strides = [layout.broadcast_strides(x[1], x[2], shape) if x else (0,) * len(shape) for x in operands]
    axes = collapse(shape, strides, layout.axis_order(out_strides))
    width = 8 if all(x is None or x[0].itemsize <= 2 for x in operands) else 4

    def fits_packs(which: int, x: _Operand | None) -> bool:
        if x is None or axes[0][which] == 0:
            return True
        return axes[0][which] == 1 and x[3] and all(axis[which] % width == 0 for axis in axes[1:])

    if axes[0][0] % width or not all(fits_packs(which, x) for which, x in enumerate(operands, 1)):
        width = 1
    axes[0] = [axes[0][0] // width, *(stride * width for stride in axes[0][1:])]
    rank, packed = pad_rank(axes)
    types = [x[0] if x else "Constant" for x in operands]
    packs = math.prod(shape) // width
    launch = kernel("elementwise.cu", "elementwise", f"op_{op}", working, width, rank, *types)
    return _Plan(launch, blocks_for(packs), packs, packed)


def apply(queue: Queue, op: str, operands: Sequence[CudaArray | Scalar], dtype: DType, out: CudaArray) -> CudaArray:
    """Writes into `out`, which no operand may overlap unless it is the very same view."""
    arrays: list[CudaArray | None] = [None, None, None]
    described: list[_Operand | None] = [None, None, None]
    numbers: list[Scalar] = [0, 0, 0]
    for at, x in enumerate(operands):
        if isinstance(x, (int, float)):
            numbers[at] = x
        else:
            arrays[at] = x
            described[at] = x.dtype, x.shape, x.strides, not x.pointer % ALIGNMENT
    result = out.dtype, out.shape, out.strides, not out.pointer % ALIGNMENT
    plan = _plan(kernel_op(op, dtype), dtypes.working(dtype), (*described, result))
    if dtype.is_floating_point:
        constants = _REALS.pack(*numbers)
    else:
        constants = _INTEGERS.pack(*[bool(x) if dtype is dtypes.bool_ else int(x) for x in numbers])
    plan.kernel(queue, op, (plan.blocks, 1), *arrays, out, plan.packs, plan.layout, constants)
    return out


def copy(queue: Queue, source: CudaArray | Scalar, target: CudaArray) -> CudaArray:
    return apply(queue, "copy", (source,), target.dtype, target)


def arranged(queue: Queue, x: CudaArray, strides: Shape, dtype: DType | None = None) -> CudaArray:
    """`x` itself if it has these dense strides and this type and is aligned for vector loads, else such a copy."""
    dtype = dtype or x.dtype
    if x.strides == strides and x.dtype is dtype and not x.pointer % ALIGNMENT:
        return x
    if type(x) is not CudaArray and not (x.dtype is dtype and layout.same_layout(x.shape, x.strides, strides)):
        deferring = queue.backend.deferring()  # a deferred array can be computed in that form to begin with
        x = (deferring and deferring.map("copy", (x,), x.shape, dtype, strides)) or x
    if x.dtype is dtype and not x.pointer % ALIGNMENT and layout.same_layout(x.shape, x.strides, strides):
        return x.view(x.shape, strides)
    return copy(queue, x, queue.empty(x.shape, dtype, strides))


def as_image(queue: Queue, x: CudaArray) -> CudaArray:
    return arranged(queue, x, layout.channels_last(x.shape))


def new_image(queue: Queue, shape: Shape, dtype: DType) -> CudaArray:
    return queue.empty(shape, dtype, layout.channels_last(shape))


def pack_width(channels: int, dtype: DType) -> int:
    """How many channels a thread moves at once."""
    width = min(ALIGNMENT // dtype.itemsize, 8)
    return 1 if channels % width else width


def result_strides(operands: Sequence[CudaArray | Scalar], shape: Shape) -> Shape:
    for x in operands:
        if not isinstance(x, (int, float)) and x.shape == shape:
            return layout.dense_like(shape, x.strides)
    return layout.row_major(shape)


def map_(
    backend: CudaBackend,
    op: str,
    operands: Sequence[CudaArray | Scalar],
    shape: Shape,
    dtype: DType,
    out: CudaArray | None = None,
) -> CudaArray:
    queue, deferring = backend.queue(), backend.deferring()
    if out is not None:
        deferred = deferring and deferring.write(op, operands, dtype, out)
        return deferred or apply(queue, op, [_apart_from(queue, x, out) for x in operands], dtype, out)
    strides = result_strides(operands, shape)
    if deferring and (deferred := deferring.map(op, operands, shape, dtype, strides)):
        return deferred
    return apply(queue, op, operands, dtype, queue.empty(shape, dtypes.bool_ if op in COMPARISONS else dtype, strides))


def _apart_from(queue: Queue, x: CudaArray | Scalar, out: CudaArray) -> CudaArray | Scalar:
    """A copy of `x` if threads could overwrite what others have yet to read of it."""
    if isinstance(x, (int, float)) or x.storage is not out.storage:
        return x
    if x.pointer == out.pointer and x.shape == out.shape and layout.same_layout(x.shape, x.strides, out.strides):
        return x
    return copy(queue, x, queue.empty(x.shape, x.dtype, layout.dense_like(x.shape, x.strides)))
