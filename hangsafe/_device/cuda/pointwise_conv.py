"""The project's own 1 x 1 convolutions, for large images with few channels. They save a batch norm one pass."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from hangsafe._device import dtypes
from hangsafe._device.cuda.array import CudaArray, Moments
from hangsafe._device.cuda.elementwise import new_image
from hangsafe._device.cuda.kernel import Kernel, blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Convolution
from hangsafe._device.layout import Shape

_PLAIN = Convolution((1, 1), (0, 0), (1, 1), 1)
_WARPS, _FILTERS_A_WARP, _RESIDENT = 8, 32, 2
# A tile's pixels, by input channels. From 256 on, cuDNN is faster by as much as the saved pass takes.
_TILES = {64: 128, 128: 64}
_LEAST_TILES = 4  # for each block, to pay for loading its filters


class Plan(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    parts: int  # of the moments


@lru_cache(maxsize=1024)
def plan_for(
    image: Shape, weight: Shape, conv: Convolution, dtype: DType, architecture: int, multiprocessors: int
) -> Plan | None:
    """None for any convolution that the kernel does not cover, or that cuDNN does faster."""
    filters, depth = weight[:2]
    if architecture < 80 or dtype.itemsize != 2 or conv != _PLAIN or weight[2:] != (1, 1):
        return None
    if depth not in _TILES or filters % 64:
        return None
    tile, across = _TILES[depth], math.gcd(_WARPS, filters // _FILTERS_A_WARP)
    columns = filters // (_FILTERS_A_WARP * across)
    rows = _RESIDENT * multiprocessors // columns
    if not rows or blocks_for(math.prod(image) // depth, tile) < _LEAST_TILES * rows:
        return None
    template = dtype, depth, across, tile
    launch = kernel("pointwise_conv.cu", "pointwise_conv", *template, shared_bytes=4 * tile * (depth + 8))
    return Plan(launch, (columns, rows), rows * _WARPS // across)


def forward(queue: Queue, plan: Plan, x: CudaArray, weight: CudaArray, shape: Shape) -> CudaArray:
    out, sums = new_image(queue, shape, x.dtype), queue.empty((plan.parts, 2 * shape[1]), dtypes.float32)
    plan.kernel(queue, "conv2d", plan.grid, x, weight, out, sums, math.prod(shape) // shape[1], shape[1])
    out.storage.moments = Moments(sums, out.shape, out.strides, out.storage.version)
    return out
