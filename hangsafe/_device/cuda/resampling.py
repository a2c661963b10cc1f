"""Average pooling, resizing and their gradients: one kernel, driven by a table of weights for each axis."""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from hangsafe._device import dtypes
from hangsafe._device.cuda import transfer
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.elementwise import ALIGNMENT, as_image, new_image, pack_width
from hangsafe._device.cuda.kernel import blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Resize, Window
from hangsafe._device.layout import Shape, channels_last
from hangsafe._device.windows import Link, pool_links, resize_links

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_Links = Callable[..., Iterable[Link]]
_MOST_TAPS = 25  # for one pass; a larger window takes one for each axis


@lru_cache(maxsize=512)
def _table(
    backend: CudaBackend, links: _Links, how: tuple[Any, ...], inputs: int, outputs: int, backward: bool, dtype: DType
) -> CudaArray:
    rows: list[dict[int, float]] = [defaultdict(float) for _ in range(inputs if backward else outputs)]
    for output, position, weight in links(*how, inputs, outputs):
        rows[position if backward else output][output if backward else position] += weight
    spans = [range(min(row), max(row) + 1) if row else range(0) for row in rows]
    table = np.zeros((len(rows), 2 + max(map(len, spans), default=0)), dtype.host)
    for line, row, span in zip(table, rows, spans, strict=True):
        line[: 2 + len(span)] = span.start, len(span), *(row[position] for position in span)
    return transfer.upload(backend.queue().outside, table, dtype)


def _resample(
    backend: CudaBackend, op: str, x: CudaArray, shape: Shape, links: _Links, hows: Iterable[tuple[Any, ...]]
) -> CudaArray:
    """`hows` are the first arguments of `links`, for down and for across."""
    queue, backward = backend.queue(), op.endswith("backward")
    inputs, outputs = (shape, x.shape) if backward else (x.shape, shape)
    wide = dtypes.working(x.dtype)
    down, across = (
        queue.keep(_table(backend, links, how, inputs[axis], outputs[axis], backward, wide))
        for axis, how in enumerate(hows, 2)
    )
    if (down.shape[1] - 2) * (across.shape[1] - 2) <= _MOST_TAPS and pack_width(x.shape[1], x.dtype) > 1:
        return _pass(queue, op, _with_even_pixels(queue, x), down, across, x.dtype)
    # The pass down has whole rows to vectorise over, whatever the channels, so it takes the larger image.
    if shape[2] < x.shape[2]:
        return _pass(queue, op, _pass(queue, op, as_image(queue, x), down, None, wide), None, across, x.dtype)
    return _pass(queue, op, _pass(queue, op, as_image(queue, x), None, across, wide), down, None, x.dtype)


def _with_even_pixels(queue: Queue, x: CudaArray) -> CudaArray:
    """Some of an image's channels, as a concatenation's gradient has, are read where they are."""
    images, channels, height, width = x.shape
    step = x.strides[3]
    is_even = x.strides == channels_last((images, step, height, width)) and step > channels and not step % 8
    return x if is_even and not x.pointer % ALIGNMENT else as_image(queue, x)


def _pass(
    queue: Queue, op: str, x: CudaArray, down: CudaArray | None, across: CudaArray | None, dtype: DType
) -> CudaArray:
    (images, channels, height, width), step = x.shape, x.strides[3]
    (out_height, down_pitch), (out_width, across_pitch) = (
        table.shape if table else (size, 0) for table, size in ((down, height), (across, width))
    )
    out = new_image(queue, (images, channels, out_height, out_width), dtype)
    if across is None:
        channels = step = channels * width
        width = out_width = 1
    pack = pack_width(channels, x.dtype if x.dtype.itemsize < dtype.itemsize else dtype)
    if down and across and not channels % (2 * pack):
        pack *= 2  # finding the taps costs more than moving one pack does
    count = math.prod(out.shape) // pack
    sizes = count, channels // pack, step, height, width, out_height, out_width, down_pitch, across_pitch
    launch = kernel("resample.cu", "resample", x.dtype, dtype, pack)
    launch(queue, op, (blocks_for(count), 1), x, down, across, out, struct.pack("9q", *sizes))
    return out


def _fuses_as_mean(backend: CudaBackend, window: Window, image: Shape, pooled: Shape) -> bool:
    deferring = backend.deferring()
    return window.kernel is None and pooled[2:] == (1, 1) and deferring is not None and deferring.is_large(image)


def avg_pool2d(backend: CudaBackend, x: CudaArray, window: Window, shape: Shape) -> CudaArray:
    if _fuses_as_mean(backend, window, x.shape, shape):
        return backend.reduce("sum", x, (2, 3), x.dtype, 1 / math.prod(x.shape[2:]))
    return _resample(backend, "avg_pool2d", x, shape, pool_links, [(window, 0), (window, 1)])


def avg_pool2d_backward(backend: CudaBackend, grad: CudaArray, window: Window, shape: Shape) -> CudaArray:
    if _fuses_as_mean(backend, window, shape, grad.shape):
        out = backend.empty(shape, grad.dtype, channels_last(shape))
        return backend.map("mul", (grad, 1 / math.prod(shape[2:])), shape, grad.dtype, out)
    return _resample(backend, "avg_pool2d backward", grad, shape, pool_links, [(window, 0), (window, 1)])


@lru_cache(maxsize=512)
def _only_repeats(mode: Resize, scale: float, inputs: int, outputs: int) -> bool:
    times, rest = divmod(outputs, inputs)
    return not rest and [*resize_links(mode, scale, inputs, outputs)] == [(at, at // times, 1) for at in range(outputs)]


def resize(backend: CudaBackend, x: CudaArray, mode: Resize, scales: tuple[float, float], shape: Shape) -> CudaArray:
    deferring = backend.deferring()
    if deferring and deferring.is_large(shape) and all(map(_only_repeats, [mode] * 2, scales, x.shape[2:], shape[2:])):
        # That is a broadcast, which the next generated kernel can read in place.
        (images, channels, height, width), (image, channel, row, pixel) = x.shape, x.strides
        spread = images, height, shape[2] // height, width, shape[3] // width, channels
        repeated = x.view(spread, (image, row, 0, pixel, 0, channel))
        out = backend.map("copy", (repeated,), spread, x.dtype, backend.empty(spread, x.dtype))
        return out.view(shape, channels_last(shape))
    return _resample(backend, "interpolate", x, shape, resize_links, [(mode, scale) for scale in scales])


def resize_backward(
    backend: CudaBackend, grad: CudaArray, mode: Resize, scales: tuple[float, float], shape: Shape
) -> CudaArray:
    return _resample(backend, "interpolate backward", grad, shape, resize_links, [(mode, scale) for scale in scales])
