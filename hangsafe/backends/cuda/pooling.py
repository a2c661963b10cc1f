"""Max pooling."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING

from hangsafe import dtypes
from hangsafe.backends.cuda.array import CudaArray
from hangsafe.backends.cuda.elementwise import as_image, new_image, pack_width
from hangsafe.backends.cuda.kernel import blocks_for, kernel
from hangsafe.backends.interface import Window
from hangsafe.layout import Shape

if TYPE_CHECKING:
    from hangsafe.backends.cuda.backend import CudaBackend


def _windows(window: Window, inputs: Shape, outputs: Shape) -> bytes:
    columns = inputs[2:], outputs[2:], window.kernel or (0, 0), window.stride, window.padding, window.dilation
    return b"".join(struct.pack("6i", *axis) for axis in zip(*columns, strict=True))


def max_pool2d(backend: CudaBackend, x: CudaArray, window: Window, shape: Shape) -> tuple[CudaArray, CudaArray]:
    queue, width = backend.queue(), pack_width(shape[1], x.dtype)
    tap = dtypes.uint8 if math.prod(window.kernel or x.shape[2:]) < 256 else dtypes.int32
    out, where = new_image(queue, shape, x.dtype), new_image(queue, shape, tap)
    count, windows = math.prod(shape) // width, _windows(window, x.shape, shape)
    launch = kernel("max_pool.cu", "max_pool", x.dtype, width, tap)
    launch(queue, "max_pool2d", (blocks_for(count), 1), as_image(queue, x), out, where, count, shape[1], windows)
    return out, where


def max_pool2d_backward(
    backend: CudaBackend, grad: CudaArray, where: CudaArray, window: Window, shape: Shape
) -> CudaArray:
    queue, width = backend.queue(), pack_width(shape[1], grad.dtype)
    out = new_image(queue, shape, grad.dtype)
    count, windows = math.prod(shape) // width, _windows(window, shape, grad.shape)
    launch = kernel("max_pool.cu", "max_pool_backward", grad.dtype, width, where.dtype)
    grid = blocks_for(count), 1
    launch(queue, "max_pool2d backward", grid, as_image(queue, grad), where, out, count, shape[1], windows)
    return out
