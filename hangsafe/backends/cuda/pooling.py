"""Max pooling."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING

from hangsafe import dtypes
from hangsafe.backends.cuda.array import CudaArray
from hangsafe.backends.cuda.elementwise import as_image, new_image, pack_width
from hangsafe.backends.cuda.kernel import blocks_for, kernel
from hangsafe.backends.cuda.stream import Queue
from hangsafe.backends.interface import Window
from hangsafe.layout import Shape

if TYPE_CHECKING:
    from hangsafe.backends.cuda.backend import CudaBackend

_THREADS = 128


def _windows(window: Window, inputs: Shape, outputs: Shape) -> bytes:
    columns = inputs[2:], outputs[2:], window.kernel or (0, 0), window.stride, window.padding, window.dilation
    return b"".join(struct.pack("6i", *axis) for axis in zip(*columns, strict=True))


def _launch(
    queue: Queue, name: str, arrays: list[CudaArray], out: CudaArray, where: CudaArray, window: Window, windows: bytes
) -> None:
    images, channels, height, width = out.shape
    pack = pack_width(channels, out.dtype)
    is_simple = window.kernel in ((2, 2), (3, 3)) and window.dilation == (1, 1) and window.stride[0] == window.stride[1]
    fixed = (window.kernel[0], window.stride[0]) if window.kernel and is_simple else (0, 0)
    grid = images * height if channels else 0, blocks_for(width * channels // pack, 8 * _THREADS)
    launch = kernel("max_pool.cu", name, out.dtype, pack, where.dtype, *fixed, threads=_THREADS)
    launch(queue, name, grid, *arrays, channels, windows)


def max_pool2d(backend: CudaBackend, x: CudaArray, window: Window, shape: Shape) -> tuple[CudaArray, CudaArray]:
    queue = backend.queue()
    tap = dtypes.uint8 if math.prod(window.kernel or x.shape[2:]) < 256 else dtypes.int32
    out, where = new_image(queue, shape, x.dtype), new_image(queue, shape, tap)
    _launch(queue, "max_pool", [as_image(queue, x), out, where], out, where, window, _windows(window, x.shape, shape))
    return out, where


def max_pool2d_backward(
    backend: CudaBackend, grad: CudaArray, where: CudaArray, window: Window, shape: Shape
) -> CudaArray:
    queue = backend.queue()
    out, windows = new_image(queue, shape, grad.dtype), _windows(window, shape, grad.shape)
    _launch(queue, "max_pool_backward", [as_image(queue, grad), where, out], out, where, window, windows)
    return out
