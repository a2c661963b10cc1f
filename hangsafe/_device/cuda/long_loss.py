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


@dataclass
class _Loss:
    """The options of one loss. Calling it computes the loss alone."""

    ignored: int
    per_row: bool

    def __call__(self, queue: Queue, *arrays: CudaArray) -> CudaArray:
        return self.reduced(queue, self.of_rows(queue, *arrays))

    def of_rows(
        self,
        queue: Queue,
        logits: CudaArray,
        target: CudaArray,
        divisor: CudaArray,
        grad: CudaArray | None = None,
        out: CudaArray | None = None,
    ) -> CudaArray:
        """Given the loss's gradient, it also writes that of the logits to `out`."""
        (rows, classes), pitch, size = logits.shape, logits.strides[0], logits.dtype.itemsize
        width, losses = pack_width(pitch, logits.dtype), queue.empty((rows,), dtypes.float32)
        # Two blocks share a multiprocessor, so that one reads while the other writes. Each size loads a module.
        room = min(1 << (classes * size - 1).bit_length(), queue.gpu.shared_bytes // 2 - 1024) if out else 0
        launch = kernel(_FILE, "long_cross_entropy", logits.dtype, width, _PACKS, threads=_THREADS, shared_bytes=room)
        options = classes, pitch, self.ignored, self.per_row, room // (width * size)
        op = "cross_entropy backward" if out else "cross_entropy"
        launch(queue, op, (rows, 1), logits, target, divisor, losses, grad, out, *options)
        return losses

    def reduced(self, queue: Queue, losses: CudaArray) -> CudaArray:
        out, length = queue.empty(losses.shape if self.per_row else (), dtypes.float32), losses.shape[0]
        reduction.reduce_middle(queue, "sum", losses, out, dtypes.float32, 1 if self.per_row else length, 1, 1.0)
        return out


@dataclass(eq=False)
class Saved:
    arrays: tuple[CudaArray, CudaArray, CudaArray]  # the logits as they were given, the labels and the divisor
    run: _Loss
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
    run, divisor = _Loss(ignored, how == "none"), queue.empty((), dtypes.float32)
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
    (given, target, divisor), run, deferring = saved.arrays, saved.run, queue.backend.deferring()
    waiting = deferring and deferring.arguments_of(saved.loss, run)
    arrays = waiting[0] if waiting else _rows(queue, given), target, divisor, grad
    (rows, classes), pitch, dtype = arrays[0].shape, arrays[0].strides[0], arrays[0].dtype
    losses: list[CudaArray] = []

    def gradient(queue: Queue, *arrays: CudaArray, in_place: bool = False) -> CudaArray:
        logits, target, divisor, grad = arrays
        room = logits if in_place else queue.empty((rows, pitch), dtype)
        losses.append(run.of_rows(queue, logits, target, divisor, grad, room))
        return room

    def loss(queue: Queue) -> CudaArray:
        _ = padded.pointer
        return run.reduced(queue, losses[0])

    # By the time that the gradient is needed, autograd has let go of the logits, and it can take their place.
    put_off = deferring and deferring.call(gradient, arrays, (rows, pitch), (pitch, 1), dtype, may_overwrite=True)
    padded = put_off or gradient(queue, *arrays)
    if deferring and waiting:
        deferring.compute_by(saved.loss, loss)
    out = padded.view((rows, classes), (pitch, 1))
    if pitch != classes:
        out = queue.backend.map("copy", (out,), out.shape, out.dtype)
    return out if out.dtype is given.dtype else queue.backend.map("copy", (out,), out.shape, given.dtype)
