"""The project's own 1 x 1 convolutions, for large images with few channels. They save a batch norm one pass.

In a step that fuses, one that widens its image is put off, and a batch norm computes it in each of its own passes.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from hangsafe._device import dtypes
from hangsafe._device.cuda import reduction
from hangsafe._device.cuda.array import CudaArray, Moments
from hangsafe._device.cuda.driver import Gpu
from hangsafe._device.cuda.elementwise import as_image, new_image
from hangsafe._device.cuda.fusion.values import DeferredArray
from hangsafe._device.cuda.kernel import Kernel, blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Convolution
from hangsafe._device.layout import Shape, channels_last

BLOCK_FILTERS = 256
_PLAIN = Convolution((1, 1), (0, 0), (1, 1), 1)
_WARPS, _FILTERS_A_WARP, _RESIDENT = 8, 32, 2
# A tile's pixels, by input channels. From 256 on, cuDNN is faster by as much as the saved pass takes.
_TILES = {64: 128, 128: 64}
_LEAST_TILES = 4  # for each block, to pay for loading its filters


class Plan(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    parts: int  # of the moments
    can_wait: bool  # for a batch norm's kernels


@lru_cache(maxsize=1024)
def plan_for(image: Shape, weight: Shape, conv: Convolution, dtype: DType, gpu: Gpu) -> Plan | None:
    """None for any convolution that the kernel does not cover, or that cuDNN does faster."""
    filters, depth = weight[:2]
    if gpu.architecture < 80 or dtype.itemsize != 2 or conv != _PLAIN or weight[2:] != (1, 1):
        return None
    if depth not in _TILES or filters % 64:
        return None
    tile, across = _TILES[depth], math.gcd(_WARPS, filters // _FILTERS_A_WARP)
    columns = filters // (_FILTERS_A_WARP * across)
    rows = _RESIDENT * gpu.multiprocessors // columns
    if not rows or blocks_for(math.prod(image) // depth, tile) < _LEAST_TILES * rows:
        return None
    stage = tile * (depth + 8) * dtype.itemsize
    stages = min(gpu.shared_bytes // (_RESIDENT * stage), 3)
    template = dtype, across, tile, stages, depth
    launch = kernel("pointwise_conv.cu", "pointwise_conv", *template, shared_bytes=stages * stage)
    return Plan(launch, (columns, rows), rows * _WARPS // across, not filters % BLOCK_FILTERS)


def forward(queue: Queue, plan: Plan, x: CudaArray, weight: CudaArray, shape: Shape) -> CudaArray:
    deferring = queue.backend.deferring() if plan.can_wait else None
    put_off = deferring and deferring.call(_stored, (x, weight), shape, channels_last(shape), x.dtype)
    return put_off or _stored(queue, x, weight)


def factors_of(x: CudaArray) -> list[CudaArray] | None:
    """The image and the filter, if `x` is their convolution and is still put off."""
    return x.storage.owner.arguments_of(x, _stored) if type(x) is DeferredArray else None


def input_gradient(
    queue: Queue, grad: CudaArray, weight: CudaArray, conv: Convolution, shape: Shape
) -> CudaArray | None:
    """Only if it can be put off. cuDNN is a little faster at storing it."""
    if conv != _PLAIN or not queue.backend.deferring():
        return None
    (filters, depth, *window), (filter_step, depth_step, *steps) = weight.shape, weight.strides
    swapped = weight.view((depth, filters, *window), (depth_step, filter_step, *steps))
    plan = plan_for(grad.shape, swapped.shape, conv, grad.dtype, queue.gpu)
    if plan is None or not plan.can_wait:
        return None
    return forward(queue, plan, grad, as_image(queue, swapped), shape)


def weight_gradient(
    queue: Queue, grad: CudaArray, x: CudaArray, conv: Convolution, shape: Shape, dtype: DType
) -> CudaArray | None:
    """Only if the kernel that made `grad` has done most of it."""
    left = grad.storage.filter_shares
    if left is None or conv != _PLAIN or shape[2:] != (1, 1) or not left.describe(grad, x):
        return None
    out, (parts, *_) = new_image(queue, shape, dtype), left.shares.shape
    reduction.reduce_middle(queue, "sum", left.shares, out, dtypes.float32, parts, math.prod(shape), 1.0)
    return out


def _stored(queue: Queue, x: CudaArray, weight: CudaArray) -> CudaArray:
    out = new_image(queue, (x.shape[0], weight.shape[0], *x.shape[2:]), x.dtype)
    out.storage.moments = Moments(moments_of(queue, x, weight, out), out.shape, out.strides, out.storage.version)
    return out


def moments_of(queue: Queue, x: CudaArray, weight: CudaArray, out: CudaArray | None = None) -> CudaArray:
    """Convolves, and gives the sums that `Moments` has."""
    plan, (filters, depth, _, _) = plan_for(x.shape, weight.shape, _PLAIN, x.dtype, queue.gpu), weight.shape
    assert plan is not None
    sums = queue.empty((plan.parts, 2 * filters), dtypes.float32)
    plan.kernel(queue, "conv2d", plan.grid, x, weight, out, sums, math.prod(x.shape) // depth, filters)
    return sums
