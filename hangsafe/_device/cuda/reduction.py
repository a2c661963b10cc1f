"""Sums, extremes and their positions."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING

from hangsafe._device import dtypes, layout
from hangsafe._device.cuda import elementwise
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.kernel import THREADS, blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Reduction
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend


@lru_cache(maxsize=1024)
def _order(shape: Shape, strides: Shape, axes: Shape, keep_order: bool) -> tuple[list[int], int]:
    """An order of axes with the reduced ones together, the array's own if possible, and the size inside those."""
    order = [axis for axis in layout.axis_order(layout.dense_like(shape, strides)) if shape[axis] != 1]
    reduced = [axis for axis in order if axis in axes]
    start = order.index(reduced[0]) if reduced else len(order)
    if order[start : start + len(reduced)] != reduced or (keep_order and reduced != sorted(reduced)):
        return [axis for axis in order if axis not in axes] + sorted(reduced), 1
    return order, math.prod(shape[axis] for axis in order[start + len(reduced) :])


def reduce(
    backend: CudaBackend, op: Reduction, x: CudaArray, axes: Shape, dtype: DType, scale: float = 1.0
) -> CudaArray:
    queue, deferring = backend.queue(), backend.deferring()
    if deferring and (deferred := deferring.reduce(op, x, axes, dtype, scale)):
        return deferred
    order, inner = _order(x.shape, x.strides, axes, op.startswith("arg"))
    x = elementwise.arranged(queue, x, layout.strides_in_order(x.shape, order))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    out = queue.empty(shape, dtype, layout.strides_in_order(shape, order))
    if op == "sum":
        working = dtypes.working(dtype) if dtype.is_floating_point else dtypes.int64
    else:
        working = dtypes.working(x.dtype)
    reduce_middle(queue, op, x, out, working, math.prod(x.shape[axis] for axis in axes), inner, scale)
    return out


def reduce_middle(
    queue: Queue, op: Reduction, x: CudaArray, out: CudaArray, working: DType, length: int, inner: int, scale: float
) -> None:
    outputs = math.prod(out.shape)
    if not outputs:
        return
    most_lanes = THREADS if inner == 1 else THREADS // min(32, 1 << (inner - 1).bit_length())
    lanes = min(most_lanes, 1 << (max(length // 4, 1) - 1).bit_length())
    blocks = blocks_for(outputs, THREADS // lanes)
    # A long axis with few outputs is cut into slices to fill the GPU, and a second launch merges them.
    slices = min(8 * queue.gpu.multiprocessors // blocks, length // (lanes * 16))
    if slices < 4 or op.startswith("arg"):
        launch = kernel("reduce.cu", "reduce", f"reduce_{op}", working, x.dtype, out.dtype)
        launch(queue, op, (blocks, 1), x, out, outputs, length, inner, lanes, scale)
        return
    partial = queue.empty((slices, outputs), working)
    launch = kernel("reduce.cu", "reduce", f"reduce_{op}", working, x.dtype, working)
    launch(queue, op, (blocks, slices), x, partial, outputs, length, inner, lanes, 1.0)
    reduce_middle(queue, op, partial, out, working, slices, outputs, scale)
