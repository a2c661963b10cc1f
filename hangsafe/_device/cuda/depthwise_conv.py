"""The project's own depthwise convolutions. They need no tuning, and save a batch norm one pass."""

from __future__ import annotations

import math
import struct

from hangsafe._device import dtypes
from hangsafe._device.cuda import reduction
from hangsafe._device.cuda.array import CudaArray, Moments
from hangsafe._device.cuda.elementwise import new_image
from hangsafe._device.cuda.kernel import THREADS, blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Convolution
from hangsafe._device.layout import Shape

_WIDE = 4  # a tile's pixels, as in the kernel
_MOST_ELEMENTS = 1 << 30  # it counts in 32 bits


def covers(image: Shape, weight: Shape, conv: Convolution, dtype: DType) -> bool:
    channels, size, padding = image[1], weight[2], conv.padding[0]
    return (
        conv.groups == channels
        and weight == (channels, 1, size, size)
        and size in (3, 5)
        and conv.stride in ((1, 1), (2, 2))
        and conv.padding[1] == padding <= size // 2
        and conv.dilation == (1, 1)
        and dtype.itemsize == 2
        and channels % 4 == 0
        and 0 < math.prod(image) < _MOST_ELEMENTS
    )


def _launch(
    queue: Queue, result: str, other: CudaArray, given: CudaArray, tiled: CudaArray, size: int, conv: Convolution
) -> CudaArray:
    """Gives the kernel's `sums`."""
    (images, channels, height, width), stride, gpu = tiled.shape, conv.stride[0], queue.gpu
    high = 4 if stride == 1 or result == "image" else 2
    launch = kernel(
        "depthwise_conv.cu", "depthwise_conv", tiled.dtype, size, stride, conv.padding[0], high, f"result_{result}"
    )
    lanes = min((32, 24, 16), key=lambda lanes: -(channels // 2) % lanes)
    columns, down, across = blocks_for(channels // 2, lanes), blocks_for(height, high), blocks_for(width, _WIDE)
    slabs = blocks_for(images * down * across, THREADS // lanes)
    rounds = blocks_for(slabs, max(launch.resident_blocks(gpu) * gpu.multiprocessors // columns, 1))
    rows = blocks_for(slabs, rounds)
    sums = queue.empty((rows, channels * {"output": 2, "image": 0, "filter": size * size}[result]), dtypes.float32)
    sizes = struct.pack(
        "10i", channels, lanes, images * down * across, down, across, height, width, *other.shape[2:], 0
    )
    op = "conv2d" if result == "output" else "conv2d backward"
    launch(queue, op, (columns, rows), other, given, None if result == "filter" else tiled, sums, sizes)
    return sums


def forward(queue: Queue, x: CudaArray, weight: CudaArray, conv: Convolution, shape: Shape) -> CudaArray:
    out = new_image(queue, shape, x.dtype)
    sums = _launch(queue, "output", x, weight, out, weight.shape[2], conv)
    out.storage.moments = Moments(sums, out.shape, out.strides, out.storage.version)
    return out


def input_gradient(queue: Queue, grad: CudaArray, weight: CudaArray, conv: Convolution, shape: Shape) -> CudaArray:
    out = new_image(queue, shape, grad.dtype)
    _launch(queue, "image", grad, weight, out, weight.shape[2], conv)
    return out


def weight_gradient(
    queue: Queue, grad: CudaArray, x: CudaArray, conv: Convolution, shape: Shape, dtype: DType
) -> CudaArray:
    sums, out = _launch(queue, "filter", x, grad, grad, shape[2], conv), new_image(queue, shape, dtype)
    reduction.reduce_middle(queue, "sum", sums, out, dtypes.float32, sums.shape[0], sums.shape[1], 1.0)
    return out
