"""Pooling and resizing of images."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from hangsafe._base.checks import option
from hangsafe._device.array import Array
from hangsafe._device.interface import Resize, Window
from hangsafe._device.layout import Shape
from hangsafe._tensor import fusion
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import arguments, shapes
from hangsafe._tensor.ops.arguments import Dims, hashable
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


def _image_size(op: str, input: Tensor) -> Shape:
    # A deferred tensor is of a float type, and reading its array would launch it.
    shape = (input._pending or arguments.floating(op, input._array)).shape
    if len(shape) not in (3, 4) or 0 in shape[-2:]:
        raise ValueError(f"{op}: got input of shape {shape}, expected (N, C, H, W) or (C, H, W), with some pixels")
    return shape[-2:]


@lru_cache(maxsize=1024)
def _plan(
    op: str, size: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Window, Shape]:
    kernel = arguments.pair(op, "kernel_size", kernel, 1)
    stride = kernel if stride in (None, ()) else arguments.pair(op, "stride", stride, 1)
    padding, dilation = arguments.pair(op, "padding", padding, 0), arguments.pair(op, "dilation", dilation, 1)
    out = []
    for length, width, step, margin, gap in zip(size, kernel, stride, padding, dilation, strict=True):
        if 2 * margin > width:
            raise ValueError(f"{op}: got padding={padding}, expected at most half of kernel_size={kernel}")
        room = length + 2 * margin - gap * (width - 1) - 1
        count = (room + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (count - 1) * step >= length + margin:  # the last window must not start in the padding
            count -= 1
        if count < 1:
            raise ValueError(f"{op}: got images of size {size}, expected them to cover a window of {kernel}")
        out.append(count)
    return Window(kernel, stride, padding, dilation), tuple(out)


def _pool(pool: Callable[[Tensor, Window, Shape], Tensor], input: Tensor, window: Window, size: Shape) -> Tensor:
    if len(input.shape) == 3:
        return shapes.squeeze(_pool(pool, shapes.unsqueeze(input, 0), window, size), 0)
    return pool(input, window, input.shape[:2] + size)


def _max(input: Tensor, window: Window, shape: Shape) -> Tensor:
    if (fused := fusion.max_pool(input, window, shape)) is not None:
        return fused
    x = input._array
    before = x.shape
    out, where = x.backend.max_pool2d(x, window, shape)

    def rule(grad: Array, needs: Sequence[bool], where: Array) -> tuple[Array]:
        return (grad.backend.max_pool2d_backward(grad, where, window, before),)

    return result("max_pool2d", out, (input,), rule, (where,))


def _average(input: Tensor, window: Window, shape: Shape) -> Tensor:
    x = input._array
    backend, before = x.backend, x.shape
    out = backend.avg_pool2d(x, window, shape)
    return result("avg_pool2d", out, (input,), lambda grad, needs: (backend.avg_pool2d_backward(grad, window, before),))


@export("F")
def max_pool2d(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    dilation: Dims = 1,
    ceil_mode: bool = False,
) -> Tensor:
    options = map(hashable, (kernel_size, stride, padding, dilation, ceil_mode))
    return _pool(_max, input, *_plan("max_pool2d", _image_size("max_pool2d", input), *options))


@export("F")
def avg_pool2d(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    options = map(hashable, (kernel_size, stride, padding, 1, ceil_mode))
    window, size = _plan("avg_pool2d", _image_size("avg_pool2d", input), *options)
    return _pool(_average, input, window._replace(count_include_pad=bool(count_include_pad)), size)


def _adapted(op: str, input: Tensor, output_size: Any) -> Shape:
    size = _image_size(op, input)
    if isinstance(output_size, tuple | list) and len(output_size) == 2:
        output_size = [own if wanted is None else wanted for own, wanted in zip(size, output_size, strict=True)]
    return arguments.pair(op, "output_size", output_size, 1)


@export("F")
def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    return _pool(_average, input, Window(None), _adapted("adaptive_avg_pool2d", input, output_size))


@export("F")
def adaptive_max_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    return _pool(_max, input, Window(None), _adapted("adaptive_max_pool2d", input, output_size))


@export("F")
def interpolate(
    input: Tensor,
    size: Dims | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    x = arguments.floating("interpolate", input._array)
    backend, before = x.backend, x.shape
    option("interpolate", "mode", mode, ("nearest", "bilinear"))
    if len(before) != 4 or 0 in before[2:]:
        raise ValueError(f"interpolate: got input of shape {before}, expected (N, C, H, W), with some pixels")
    if mode == "nearest" and align_corners is not None:
        raise ValueError("interpolate: got align_corners with mode='nearest', expected it only with 'bilinear'")
    if (size is None) == (scale_factor is None):
        raise ValueError(f"interpolate: got size={size} and scale_factor={scale_factor}, expected exactly one of them")
    factors = None
    if scale_factor is not None:
        factors = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * 2
        if len(factors) != 2 or not all(0 < factor < math.inf for factor in factors):
            raise ValueError(f"interpolate: got scale_factor={scale_factor}, expected one or two positive numbers")
        size = [math.floor(length * factor) for length, factor in zip(before[2:], factors, strict=True)]
    after = arguments.pair("interpolate", "size", size, 1)

    def scale(axis: int) -> float:
        if align_corners:
            return (before[2 + axis] - 1) / (after[axis] - 1) if after[axis] > 1 else 0.0
        return 1 / factors[axis] if factors and not recompute_scale_factor else before[2 + axis] / after[axis]

    how: Resize = "nearest" if mode == "nearest" else "bilinear_aligned" if align_corners else "bilinear"
    scales = (scale(0), scale(1))
    out = backend.resize(x, how, scales, before[:2] + after)
    return result(
        "interpolate", out, (input,), lambda grad, needs: (backend.resize_backward(grad, how, scales, before),)
    )
