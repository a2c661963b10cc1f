"""The project's own 3 x 3 convolutions, for layers too narrow for cuDNN's tiles."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from hangsafe._device import dtypes
from hangsafe._device.cuda import reduction
from hangsafe._device.cuda.array import CudaArray, Moments
from hangsafe._device.cuda.elementwise import new_image
from hangsafe._device.cuda.kernel import Kernel, blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Convolution
from hangsafe._device.layout import Shape

_FILE = "narrow_conv.cu"
_PLAIN = Convolution((1, 1), (1, 1), (1, 1), 1)
# With 64 channels cuDNN is faster once there are enough pixels to fill its tiles.
_MOST_PIXELS = {16: 1 << 30, 32: 1 << 30, 64: 1 << 14}


class Plan(NamedTuple):
    forward: Kernel
    backward: Kernel
    blocks: int
    filter_gradient: Kernel
    filter_tiles: int


@lru_cache(maxsize=1024)
def plan_for(image: Shape, weight: Shape, conv: Convolution, dtype: DType, architecture: int) -> Plan | None:
    """None for any convolution that these kernels do not cover. The sizes here are those in the kernels."""
    images, channels, height, width = image
    if architecture < 80 or dtype.itemsize != 2 or conv != _PLAIN or weight != (channels, channels, 3, 3):
        return None
    if not 0 < images * height * width <= _MOST_PIXELS.get(channels, 0) or not 4 <= width <= 64:
        return None
    rows, tall_rows = 4096 // channels // width, 512 // width
    shared = 2 * (channels * (9 * channels + 8) + (rows + 2) * (width + 2) * (channels + 8))
    if shared > 96 << 10:
        return None
    template = dtype, channels, width
    forward, backward = (kernel(_FILE, "narrow_conv", *template, way, shared_bytes=shared) for way in (False, True))
    shared = 48 * (512 + (tall_rows + 2) * (width + 2))
    gradient = kernel(_FILE, "narrow_conv_filter_gradient", *template, threads=288, shared_bytes=shared)
    tiles = blocks_for(images * (height + 1), tall_rows)
    return Plan(forward, backward, images * blocks_for(height, rows), gradient, tiles)


def forward(queue: Queue, plan: Plan, x: CudaArray, weight: CudaArray) -> CudaArray:
    out, sums = new_image(queue, x.shape, x.dtype), queue.empty((plan.blocks, 2 * x.shape[1]), dtypes.float32)
    plan.forward(queue, "conv2d", (plan.blocks, 1), x, weight, out, sums, x.shape[2])
    out.storage.moments = Moments(sums, out.shape, out.strides, out.storage.version)
    return out


def input_gradient(queue: Queue, plan: Plan, grad: CudaArray, weight: CudaArray) -> CudaArray:
    out = new_image(queue, grad.shape, grad.dtype)
    plan.backward(queue, "conv2d backward", (plan.blocks, 1), grad, weight, out, None, grad.shape[2])
    return out


def weight_gradient(queue: Queue, plan: Plan, grad: CudaArray, x: CudaArray, dtype: DType) -> CudaArray:
    images, channels, height, _ = x.shape
    parts, size = (channels // 16) ** 2, 9 * channels**2
    slices = min(plan.filter_tiles, blocks_for(3 * queue.gpu.multiprocessors, parts))
    partial = queue.empty((slices, size), dtypes.float32)
    out = new_image(queue, (channels, channels, 3, 3), dtype)
    plan.filter_gradient(queue, "conv2d backward", (slices, parts), x, grad, partial, images, height)
    reduction.reduce_middle(queue, "sum", partial, out, dtypes.float32, slices, size, 1.0)
    return out
