"""Cross-entropy, fused with its softmax and its reduction."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from hangsafe._device import dtypes
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.elementwise import ALIGNMENT, arranged, as_image, new_image, pack_width
from hangsafe._device.cuda.kernel import THREADS, blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.interface import LossReduction
from hangsafe._device.layout import row_major

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_FEWEST_LONG = 2048  # classes, for a block to take a row
_MOST_PADDING = 64
_PACKS = 4  # that a thread has in flight


class _Saved(NamedTuple):
    arrays: tuple[CudaArray, CudaArray, CudaArray | None, CudaArray, CudaArray]  # as both kernels take them
    ignore_index: int
    smoothing: float
    per_row: bool
    is_long: bool


def _long_rows(queue: Queue, logits: CudaArray) -> CudaArray:
    """Reads a matrix product's padded result where it is, even through a cast to float32."""
    deferring = queue.backend.deferring()
    narrow = (dtypes.float16, dtypes.bfloat16) if logits.dtype is dtypes.float32 else ()
    found = deferring.original(logits, *narrow) if deferring else logits
    is_padded = found.strides[1] == 1 and 0 <= found.strides[0] - found.shape[1] <= _MOST_PADDING
    return found if is_padded and not found.pointer % ALIGNMENT else as_image(queue, logits)


def cross_entropy(
    backend: CudaBackend,
    logits: CudaArray,
    target: CudaArray,
    weight: CudaArray | None,
    ignore_index: int,
    smoothing: float,
    how: LossReduction,
) -> tuple[CudaArray, _Saved]:
    queue, working = backend.queue(), dtypes.working(logits.dtype)
    rows, classes, per_row = math.prod(target.shape), logits.shape[1], how == "none"
    is_long = len(logits.shape) == 2 and classes >= _FEWEST_LONG and working is dtypes.float32
    is_long = is_long and weight is None and not smoothing
    given, logits = logits, _long_rows(queue, logits) if is_long else as_image(queue, logits)
    pitch = logits.strides[0] if is_long else classes
    arrays = (
        logits,
        arranged(queue, target, row_major(target.shape)),
        weight and arranged(queue, weight, (1,)),
        queue.empty((rows, 2), working),
        queue.empty((2,), working),
    )
    loss = queue.empty(target.shape if per_row else (), working)
    if is_long:
        launch = kernel("loss.cu", "long_log_sums", logits.dtype, pack_width(pitch, logits.dtype))
        launch(queue, "cross_entropy", (rows, 1), logits, arrays[3], classes, pitch)
    lanes = 1 if classes <= 32 or is_long else 32
    grid = min(max(blocks_for(rows, THREADS // lanes), 1), 8 * queue.gpu.multiprocessors), 1
    results = (loss, None) if per_row else (None, loss)
    places = queue.outside.scratch, queue.outside.fault
    launch = kernel("loss.cu", "cross_entropy", logits.dtype, lanes, is_long)
    options = ignore_index, smoothing, how == "mean", pitch
    launch(queue, "cross_entropy", grid, *arrays, *results, *places, rows, classes, *options)
    return loss, _Saved((given, *arrays[1:]) if is_long else arrays, ignore_index, smoothing, per_row, is_long)


def cross_entropy_backward(backend: CudaBackend, grad: CudaArray, saved: _Saved) -> CudaArray:
    queue, logits = backend.queue(), saved.arrays[0]
    grad = arranged(queue, grad, row_major(grad.shape), dtypes.working(logits.dtype))
    if saved.is_long:
        return _long_backward(queue, grad, saved)
    out, count = new_image(queue, logits.shape, logits.dtype), math.prod(logits.shape)
    width = pack_width(count, logits.dtype)
    options = logits.shape[1], saved.ignore_index, saved.smoothing, saved.per_row
    launch = kernel("loss.cu", "cross_entropy_backward", logits.dtype, width)
    launch(queue, "cross_entropy backward", (blocks_for(count // width), 1), grad, *saved.arrays, out, count, *options)
    return out


def _long_backward(queue: Queue, grad: CudaArray, saved: _Saved) -> CudaArray:
    given, target, _, log_sums, totals = saved.arrays
    logits = _long_rows(queue, given)
    (rows, classes), pitch = logits.shape, logits.strides[0]
    out = queue.empty((rows, pitch), logits.dtype).view(logits.shape, logits.strides)
    width = pack_width(pitch, logits.dtype)
    tiles = blocks_for(classes, THREADS * _PACKS * width)
    launch = kernel("loss.cu", "long_cross_entropy_backward", logits.dtype, width, _PACKS)
    options = classes, pitch, saved.ignore_index, saved.per_row, tiles
    launch(queue, "cross_entropy backward", (rows * tiles, 1), grad, logits, target, log_sums, totals, out, *options)
    if pitch != classes:
        out = queue.backend.map("copy", (out,), out.shape, out.dtype)
    return out if out.dtype is given.dtype else queue.backend.map("copy", (out,), out.shape, given.dtype)
