"""Max pooling."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, Any

from hangsafe._device import dtypes
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.elementwise import arranged, as_image, new_image, pack_width
from hangsafe._device.cuda.kernel import blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Window
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_THREADS = 128
_NO_NORM = (None, None, None, None, 0)


def _windows(window: Window, inputs: Shape, outputs: Shape) -> bytes:
    columns = inputs[2:], outputs[2:], window.kernel or (0, 0), window.stride, window.padding, window.dilation
    return b"".join(struct.pack("6i", *axis) for axis in zip(*columns, strict=True))


def _launch(
    queue: Queue,
    name: str,
    arguments: list[Any],
    out: CudaArray,
    tap: DType,
    window: Window,
    is_normed: bool,
    windows: bytes,
) -> None:
    images, channels, height, width = out.shape
    pack = pack_width(channels, out.dtype)
    is_simple = window.kernel in ((2, 2), (3, 3)) and window.dilation == (1, 1) and window.stride[0] == window.stride[1]
    fixed = (window.kernel[0], window.stride[0]) if window.kernel and is_simple else (0, 0)
    grid = images * height if channels else 0, blocks_for(width * channels // pack, 8 * _THREADS)
    launch = kernel("max_pool.cu", name, out.dtype, pack, tap, *fixed, is_normed, threads=_THREADS)
    launch(queue, name, grid, *arguments, channels, windows)


def max_pool2d(
    backend: CudaBackend, x: CudaArray, window: Window, shape: Shape, statistics: CudaArray | None = None
) -> tuple[CudaArray, CudaArray]:
    queue = backend.queue()
    tap = dtypes.uint8 if math.prod(window.kernel or x.shape[2:]) < 256 else dtypes.int32
    out, where = new_image(queue, shape, x.dtype), new_image(queue, shape, tap)
    arrays = [as_image(queue, x), statistics, out, where]
    _launch(queue, "max_pool", arrays, out, tap, window, bool(statistics), _windows(window, x.shape, shape))
    return out, where


def _backward(
    queue: Queue, grad: CudaArray, where: CudaArray, window: Window, shape: Shape, norm: tuple[Any, ...]
) -> CudaArray:
    out, windows = new_image(queue, shape, grad.dtype), _windows(window, shape, grad.shape)
    arguments = [as_image(queue, grad), where, *norm, out]
    _launch(queue, "max_pool_backward", arguments, out, where.dtype, window, norm is not _NO_NORM, windows)
    return out


def max_pool2d_backward(
    backend: CudaBackend, grad: CudaArray, where: CudaArray, window: Window, shape: Shape
) -> CudaArray:
    return _backward(backend.queue(), grad, where, window, shape, _NO_NORM)


def pooled_norm_input_gradient(
    backend: CudaBackend,
    sums: Any,
    where: CudaArray,
    window: Window,
    x: CudaArray,
    statistics: CudaArray,
    count: int | None,
) -> CudaArray:
    queue = backend.queue()
    totals = arranged(queue, sums.weight, (1,)), arranged(queue, sums.bias, (1,))
    norm = as_image(queue, x), statistics, *totals, 1 / count if count else 0
    return _backward(queue, sums.output, where, window, x.shape, norm)
