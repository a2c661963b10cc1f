"""Average pooling, resizing and their gradients: one kernel, driven by a table of weights for each axis."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from hangsafe._device import dtypes
from hangsafe._device.cuda import transfer
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.elementwise import as_image, new_image, pack_width
from hangsafe._device.cuda.kernel import blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Resize, Window
from hangsafe._device.layout import Shape
from hangsafe._device.windows import Link, pool_links, resize_links

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_Links = Callable[..., Iterable[Link]]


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
    down, across = (
        (axis, queue.keep(_table(backend, links, how, inputs[axis], outputs[axis], backward, dtypes.working(x.dtype))))
        for axis, how in enumerate(hows, 2)
    )
    # The pass down has whole rows to vectorise over, whatever the channels, so it takes the larger image.
    first, second = (down, across) if shape[2] < x.shape[2] else (across, down)
    halfway = _along(queue, op, as_image(queue, x), *first, dtypes.working(x.dtype))
    return _along(queue, op, halfway, *second, x.dtype)


def _along(queue: Queue, op: str, x: CudaArray, axis: int, table: CudaArray, dtype: DType) -> CudaArray:
    size, pitch = table.shape
    out = new_image(queue, (*x.shape[:axis], size, *x.shape[axis + 1 :]), dtype)
    inner = x.shape[1] * (x.shape[3] if axis == 2 else 1)
    width = pack_width(inner, x.dtype if x.dtype.itemsize < dtype.itemsize else dtype)
    count = math.prod(out.shape) // width
    launch = kernel("resample.cu", "resample", x.dtype, dtype, width)
    launch(queue, op, (blocks_for(count), 1), x, table, out, count, inner // width, x.shape[axis], size, pitch)
    return out


def avg_pool2d(backend: CudaBackend, x: CudaArray, window: Window, shape: Shape) -> CudaArray:
    return _resample(backend, "avg_pool2d", x, shape, pool_links, [(window, 0), (window, 1)])


def avg_pool2d_backward(backend: CudaBackend, grad: CudaArray, window: Window, shape: Shape) -> CudaArray:
    return _resample(backend, "avg_pool2d backward", grad, shape, pool_links, [(window, 0), (window, 1)])


def resize(backend: CudaBackend, x: CudaArray, mode: Resize, scales: tuple[float, float], shape: Shape) -> CudaArray:
    return _resample(backend, "interpolate", x, shape, resize_links, [(mode, scale) for scale in scales])


def resize_backward(
    backend: CudaBackend, grad: CudaArray, mode: Resize, scales: tuple[float, float], shape: Shape
) -> CudaArray:
    return _resample(backend, "interpolate backward", grad, shape, resize_links, [(mode, scale) for scale in scales])
