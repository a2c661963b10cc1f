"""Convolutions and their gradients, channels-last."""

from __future__ import annotations

import contextlib
import math
import struct
from typing import TYPE_CHECKING, Any

from hangsafe._device import compute, dtypes
from hangsafe._device.cuda import (
    cudnn_plans,
    depthwise_conv,
    elementwise,
    narrow_conv,
    pointwise_conv,
    rounded,
    unfolding,
)
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.cudnn_plans import Problem
from hangsafe._device.cuda.elementwise import as_image, new_image
from hangsafe._device.cuda.kernel import blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Convolution
from hangsafe._device.layout import Shape, channels_last, row_major

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_LARGEST_BRANCH = 1 << 23  # elements


def _solve(
    queue: Queue, result: CudaArray, image: CudaArray, weight: CudaArray, output: CudaArray, conv: Convolution
) -> CudaArray:
    """Computes `result`, which is one of the three arrays, from the other two."""
    if 0 in image.shape or 0 in output.shape:
        return elementwise.copy(queue, 0, result)
    which = "output" if result is output else "image" if result is image else "filter"
    problem = Problem(which, image.shape, weight.shape, output.shape, conv, result.dtype)  # type: ignore[arg-type]
    first, second, third = (queue.write(x) if x is result else queue.read(x) for x in (image, weight, output))
    # The frontend's plans for float64 run, but give wrong results.
    if result.dtype is dtypes.float64 or not cudnn_plans.convolve(queue, problem, (first, second, third)):
        count = math.prod(result.shape)
        sizes = *image.shape, *output.shape[1:], *weight.shape[2:], *conv.stride, *conv.padding, *conv.dilation
        launch = kernel("direct_conv.cu", "direct_conv", result.dtype, f"result_{which}")
        launch(
            queue,
            "conv2d",
            (blocks_for(count), 1),
            first,
            second,
            third,
            count,
            struct.pack("16i", *sizes, conv.groups),
        )
    return result


def _is_product(image: Shape, weight: Shape, conv: Convolution) -> bool:
    """Whether it is a linear layer on one pixel, or on a transformer's patches. cuDNN is slow at both."""
    is_tiled = weight[2:] == conv.stride and not image[2] % weight[2] and not image[3] % weight[3]
    is_plain = conv[1:] == unfolding.UNFOLDED[1:] and 0 not in image
    return is_tiled and is_plain and (weight[2:] != (1, 1) or image[2:] == (1, 1))


def _patches(x: CudaArray, size: Shape) -> Any:
    """A channels-last image as (images, down, across, rows, columns, channels)."""
    (images, channels, height, width), (image, _, row, pixel) = x.shape, channels_last(x.shape)
    shape = images, height // size[0], width // size[1], *size, channels
    return x.view(shape, (image, size[0] * row, size[1] * pixel, row, pixel, 1))


def _rows(x: CudaArray, size: Shape = (1, 1)) -> Any:
    patches = _patches(x, size)
    return compute.reshape(patches, (math.prod(patches.shape[:3]), math.prod(patches.shape[3:])))


def _product(backend: CudaBackend, a: Any, b: Any, shape: Shape, dtype: DType) -> CudaArray:
    out = backend.matmul(a, b, None, dtype)
    return elementwise.arranged(backend.queue(), out, row_major(out.shape), dtype).view(shape, channels_last(shape))


def conv2d(backend: CudaBackend, x: CudaArray, weight: CudaArray, conv: Convolution, shape: Shape) -> CudaArray:
    queue = backend.queue()
    x, weight = as_image(queue, x), rounded.as_filter(queue, weight, x.dtype)
    if narrow := narrow_conv.plan_for(x.shape, weight.shape, conv, x.dtype, queue.gpu.architecture):
        return narrow_conv.forward(queue, narrow, x, weight)
    if pointwise := pointwise_conv.plan_for(x.shape, weight.shape, conv, x.dtype, queue.gpu):
        return pointwise_conv.forward(queue, pointwise, x, weight, shape)
    if depthwise_conv.covers(x.shape, weight.shape, conv, x.dtype):
        return depthwise_conv.forward(queue, x, weight, conv, shape)
    if _is_product(x.shape, weight.shape, conv):
        return _product(backend, _rows(x, conv.stride), compute.transpose(_rows(weight, conv.stride)), shape, x.dtype)
    if plan := unfolding.plan_for(weight.shape, conv, x.dtype):
        x, weight, conv = plan.image(queue, x, shape), plan.filter(queue, weight), unfolding.UNFOLDED
    out = new_image(queue, shape, x.dtype)
    return _solve(queue, out, x, weight, out, conv)


def conv2d_input_gradient(
    backend: CudaBackend, grad: CudaArray, weight: CudaArray, conv: Convolution, shape: Shape
) -> CudaArray:
    queue = backend.queue()
    grad, weight = as_image(queue, grad), rounded.as_filter(queue, weight, grad.dtype)
    if narrow := narrow_conv.plan_for(shape, weight.shape, conv, grad.dtype, queue.gpu.architecture):
        return narrow_conv.input_gradient(queue, narrow, grad, weight)
    if put_off := pointwise_conv.input_gradient(queue, grad, weight, conv, shape):
        return put_off
    if depthwise_conv.covers(shape, weight.shape, conv, grad.dtype):
        return depthwise_conv.input_gradient(queue, grad, weight, conv, shape)
    out = new_image(queue, shape, grad.dtype)
    if _is_product(shape, weight.shape, conv):
        patches = _patches(out, conv.stride)
        compute.write(patches, compute.reshape(backend.matmul(_rows(grad), _rows(weight, conv.stride)), patches.shape))
        return out
    return _solve(queue, out, out, weight, grad, conv)


def conv2d_weight_gradient(
    backend: CudaBackend, grad: CudaArray, x: CudaArray, conv: Convolution, shape: Shape, dtype: DType
) -> CudaArray:
    queue = backend.queue()
    # Nothing needs this result before the optimizer does, so it can fill the gaps between other small kernels.
    # Large ones leave no gaps, and a branch would only keep their memory for longer.
    is_small = math.prod(x.shape) + math.prod(grad.shape) < _LARGEST_BRANCH
    _ = grad.pointer, x.pointer  # deferred ones are computed now, since the main lane may need them too
    with queue.branch() if is_small else contextlib.nullcontext():
        grad, x = as_image(queue, grad), as_image(queue, x)
        if begun := pointwise_conv.weight_gradient(queue, grad, x, conv, shape, dtype):
            return begun
        if narrow := narrow_conv.plan_for(x.shape, shape, conv, x.dtype, queue.gpu.architecture):
            return narrow_conv.weight_gradient(queue, narrow, grad, x, dtype)
        if depthwise_conv.covers(x.shape, shape, conv, x.dtype):
            return depthwise_conv.weight_gradient(queue, grad, x, conv, shape, dtype)
        if _is_product(x.shape, shape, conv):
            return _product(backend, compute.transpose(_rows(grad)), _rows(x, conv.stride), shape, dtype)
        if plan := unfolding.plan_for(shape, conv, x.dtype):
            out = new_image(queue, plan.filter_shape, x.dtype)
            _solve(queue, out, plan.image(queue, x, grad.shape), out, grad, unfolding.UNFOLDED)
            return plan.fold_filter(queue, out, dtype)
        out = new_image(queue, shape, x.dtype)
        _solve(queue, out, x, out, grad, conv)
        return elementwise.arranged(queue, out, out.strides, dtype)
