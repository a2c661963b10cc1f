"""Cross-entropy, fused with its softmax and its reduction."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from hangsafe._device import dtypes
from hangsafe._device.cuda import long_loss
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.elementwise import arranged, as_image, new_image, pack_width
from hangsafe._device.cuda.kernel import THREADS, blocks_for, kernel
from hangsafe._device.interface import LossReduction
from hangsafe._device.layout import row_major

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend


class _Saved(NamedTuple):
    arrays: tuple[CudaArray, CudaArray, CudaArray | None, CudaArray, CudaArray]  # as both kernels take them
    ignore_index: int
    smoothing: float
    per_row: bool


def cross_entropy(
    backend: CudaBackend,
    logits: CudaArray,
    target: CudaArray,
    weight: CudaArray | None,
    ignore_index: int,
    smoothing: float,
    how: LossReduction,
    need_gradient: bool,
) -> tuple[CudaArray, _Saved | long_loss.Saved]:
    queue, working = backend.queue(), dtypes.working(logits.dtype)
    rows, classes, per_row = math.prod(target.shape), logits.shape[1], how == "none"
    target = arranged(queue, target, row_major(target.shape))
    if long_loss.covers(logits) and weight is None and not smoothing:
        return long_loss.forward(queue, logits, target, ignore_index, how, need_gradient)
    weight = weight and arranged(queue, weight, (1,))
    arrays = as_image(queue, logits), target, weight, queue.empty((rows, 2), working), queue.empty((2,), working)
    loss = queue.empty(target.shape if per_row else (), working)
    lanes = 1 if classes <= 32 else 32
    grid = min(max(blocks_for(rows, THREADS // lanes), 1), 8 * queue.gpu.multiprocessors), 1
    results = (loss, None) if per_row else (None, loss)
    places = queue.outside.scratch, queue.outside.fault
    launch = kernel("loss.cu", "cross_entropy", logits.dtype, lanes)
    options = ignore_index, smoothing, how == "mean"
    launch(queue, "cross_entropy", grid, *arrays, *results, *places, rows, classes, *options)
    return loss, _Saved(arrays, ignore_index, smoothing, per_row)


def cross_entropy_backward(backend: CudaBackend, grad: CudaArray, saved: _Saved | long_loss.Saved) -> CudaArray:
    queue, logits = backend.queue(), saved.arrays[0]
    grad = arranged(queue, grad, row_major(grad.shape), dtypes.working(logits.dtype))
    if isinstance(saved, long_loss.Saved):
        return long_loss.backward(queue, grad, saved)
    out, count = new_image(queue, logits.shape, logits.dtype), math.prod(logits.shape)
    width = pack_width(count, logits.dtype)
    options = logits.shape[1], saved.ignore_index, saved.smoothing, saved.per_row
    launch = kernel("loss.cu", "cross_entropy_backward", logits.dtype, width)
    launch(queue, "cross_entropy backward", (blocks_for(count // width), 1), grad, *saved.arrays, out, count, *options)
    return out
