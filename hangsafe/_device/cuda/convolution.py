"""Convolutions and their gradients, channels-last."""

from __future__ import annotations

import contextlib
import math
import struct
from typing import TYPE_CHECKING

from hangsafe._device import dtypes
from hangsafe._device.cuda import cudnn_plans, elementwise, narrow_conv, pointwise_conv, rounded, unfolding
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.cudnn_plans import Problem
from hangsafe._device.cuda.elementwise import as_image, new_image
from hangsafe._device.cuda.kernel import blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Convolution
from hangsafe._device.layout import Shape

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


def conv2d(backend: CudaBackend, x: CudaArray, weight: CudaArray, conv: Convolution, shape: Shape) -> CudaArray:
    queue = backend.queue()
    x, weight = as_image(queue, x), rounded.as_filter(queue, weight, x.dtype)
    if narrow := narrow_conv.plan_for(x.shape, weight.shape, conv, x.dtype, queue.gpu.architecture):
        return narrow_conv.forward(queue, narrow, x, weight)
    gpu = queue.gpu
    if pointwise := pointwise_conv.plan_for(
        x.shape, weight.shape, conv, x.dtype, gpu.architecture, gpu.multiprocessors
    ):
        return pointwise_conv.forward(queue, pointwise, x, weight, shape)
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
    out = new_image(queue, shape, grad.dtype)
    return _solve(queue, out, out, weight, grad, conv)


def conv2d_weight_gradient(
    backend: CudaBackend, grad: CudaArray, x: CudaArray, conv: Convolution, shape: Shape, dtype: DType
) -> CudaArray:
    queue = backend.queue()
    # Nothing needs this result before the optimizer does, so it can fill the gaps between other small kernels.
    # Large ones leave no gaps, and a branch would only keep their memory for longer.
    is_small = math.prod(x.shape) + math.prod(grad.shape) < _LARGEST_BRANCH
    with queue.branch() if is_small else contextlib.nullcontext():
        grad, x = as_image(queue, grad), as_image(queue, x)
        if narrow := narrow_conv.plan_for(x.shape, shape, conv, x.dtype, queue.gpu.architecture):
            return narrow_conv.weight_gradient(queue, narrow, grad, x, dtype)
        if plan := unfolding.plan_for(shape, conv, x.dtype):
            out = new_image(queue, plan.filter_shape, x.dtype)
            _solve(queue, out, plan.image(queue, x, grad.shape), out, grad, unfolding.UNFOLDED)
            return plan.fold_filter(queue, out, dtype)
        out = new_image(queue, shape, x.dtype)
        _solve(queue, out, x, out, grad, conv)
        return elementwise.arranged(queue, out, out.strides, dtype)
