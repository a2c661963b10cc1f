"""Cross-entropy over a vocabulary. A step that fuses puts it off, so that one pass gives the loss and its gradient."""

from __future__ import annotations

from dataclasses import dataclass

from hangsafe._device import dtypes
from hangsafe._device.cuda import reduction
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.elementwise import ALIGNMENT, as_image, pack_width
from hangsafe._device.cuda.kernel import kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.interface import LossReduction

_FILE = "long_loss.cu"
_FEWEST_CLASSES = 2048  # for a block to take a row
_MOST_PADDING = 64
_THREADS, _PACKS = 512, 4

_Gradients = tuple[CudaArray, CudaArray]  # the loss's, and where that of the logits goes


class _Pass:
    """A launch over the logits, which takes on any gradient that is `wanted` by then."""

    def __init__(self, ignored: int, per_row: bool) -> None:
        self.ignored, self.per_row = ignored, per_row
        self.wanted: _Gradients | None = None

    def __call__(self, queue: Queue, logits: CudaArray, target: CudaArray, divisor: CudaArray) -> CudaArray:
        wanted, self.wanted = self.wanted, None
        return self.launch(queue, logits, target, divisor, wanted)

    def launch(
        self, queue: Queue, logits: CudaArray, target: CudaArray, divisor: CudaArray, wanted: _Gradients | None
    ) -> CudaArray:
        grad, out = wanted or (None, None)
        (rows, classes), pitch = logits.shape, logits.strides[0]
        width, losses = pack_width(pitch, logits.dtype), queue.empty((rows,), dtypes.float32)
        # Two blocks share a multiprocessor, so that one reads while the other writes. Each size loads a module.
        room = (
            min(1 << (classes * logits.dtype.itemsize - 1).bit_length(), queue.gpu.shared_bytes // 2 - 1024)
            if out
            else 0
        )
        launch = kernel(_FILE, "long_cross_entropy", logits.dtype, width, _PACKS, threads=_THREADS, shared_bytes=room)
        options = classes, pitch, self.ignored, self.per_row, room // (width * logits.dtype.itemsize)
        op = "cross_entropy backward" if out else "cross_entropy"
        launch(queue, op, (rows, 1), logits, target, divisor, losses, grad, out, *options)
        if self.per_row:
            return losses
        total = queue.empty((), dtypes.float32)
        reduction.reduce_middle(queue, "sum", losses, total, dtypes.float32, rows, 1, 1.0)
        return total


@dataclass(eq=False)
class Saved:
    arrays: tuple[CudaArray, CudaArray, CudaArray]  # the logits as they were given, the labels and the divisor
    run: _Pass
    loss: CudaArray


def covers(logits: CudaArray) -> bool:
    is_long = len(logits.shape) == 2 and logits.shape[0] > 0 and logits.shape[1] >= _FEWEST_CLASSES
    return is_long and dtypes.working(logits.dtype) is dtypes.float32


def _rows(queue: Queue, logits: CudaArray) -> CudaArray:
    """Reads a matrix product's padded result where it is, even through a cast to float32."""
    deferring = queue.backend.deferring()
    narrow = (dtypes.float16, dtypes.bfloat16) if logits.dtype is dtypes.float32 else ()
    found = deferring.original(logits, *narrow) if deferring else logits
    is_padded = found.strides[1] == 1 and 0 <= found.strides[0] - found.shape[1] <= _MOST_PADDING
    return found if is_padded and not found.pointer % ALIGNMENT else as_image(queue, logits)


def forward(
    queue: Queue, logits: CudaArray, target: CudaArray, ignored: int, how: LossReduction, need_gradient: bool
) -> tuple[CudaArray, Saved]:
    run, divisor = _Pass(ignored, how == "none"), queue.empty((), dtypes.float32)
    count = kernel(_FILE, "count_labels", dtypes.float32, threads=_THREADS)
    count(queue, "cross_entropy", (1, 1), target, divisor, queue.outside.fault, *logits.shape, ignored, how == "mean")
    arrays, deferring = (_rows(queue, logits), target, divisor), queue.backend.deferring() if need_gradient else None
    shape, strides = (target.shape, (1,)) if run.per_row else ((), ())
    loss = (deferring and deferring.call(run, arrays, shape, strides, dtypes.float32)) or run(queue, *arrays)
    saved = Saved((logits, target, divisor), run, loss)
    if deferring:  # a checkpoint's first run, or a loss that is only logged, has no backward
        deferring.compute_without(loss, saved)
    return loss, saved


def backward(queue: Queue, grad: CudaArray, saved: Saved) -> CudaArray:
    (given, target, divisor), run, loss = saved.arrays, saved.run, saved.loss
    deferring = queue.backend.deferring()
    waiting = deferring and deferring.arguments_of(loss, run)
    logits = waiting[0] if waiting else _rows(queue, given)
    (rows, classes), pitch = logits.shape, logits.strides[0]
    out = queue.empty((rows, pitch), logits.dtype).view(logits.shape, logits.strides)
    if waiting:
        run.wanted = grad, out
        _ = loss.pointer
    if not waiting or run.wanted:  # or another thread has just computed the loss
        run.launch(queue, logits, target, divisor, (grad, out))
    if pitch != classes:
        out = queue.backend.map("copy", (out,), out.shape, out.dtype)
    return out if out.dtype is given.dtype else queue.backend.map("copy", (out,), out.shape, given.dtype)
