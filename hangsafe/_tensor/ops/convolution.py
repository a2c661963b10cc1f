"""Convolution."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from hangsafe._base.checks import option
from hangsafe._device import compute, dtypes, layout
from hangsafe._device.array import Array
from hangsafe._device.interface import Convolution
from hangsafe._device.layout import Shape
from hangsafe._tensor import autocasting
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import arguments, shapes
from hangsafe._tensor.ops.arguments import Dims
from hangsafe._tensor.ops.padding import pad
from hangsafe._tensor.ops.products import checked_bias
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


@lru_cache(maxsize=1024)
def _plan(
    shape: Shape, kernel: Shape, stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[Convolution, Shape, Shape | None]:
    """The convolution, its result's shape, and any padding that must be added first because it is lopsided."""
    if len(shape) != 4:
        raise ValueError(f"conv2d: got input of shape {shape}, expected (N, C, H, W) or (C, H, W)")
    if len(kernel) != 4 or 0 in kernel:
        raise ValueError(f"conv2d: got a weight of shape {kernel}, expected (out, in / groups, height, width)")
    if arguments.integer("conv2d", "groups", groups) < 1 or kernel[0] % groups:
        raise ValueError(f"conv2d: got groups={groups}, expected a divisor of the {kernel[0]} output channels")
    if shape[1] != kernel[1] * groups:
        raise ValueError(
            f"conv2d: got input of shape {shape} with {shape[1]} channels, expected {kernel[1] * groups} for a "
            f"weight of shape {kernel} and groups={groups}"
        )
    stride, dilation = arguments.pair("conv2d", "stride", stride, 1), arguments.pair("conv2d", "dilation", dilation, 1)
    reach = [dilation[axis] * (kernel[2 + axis] - 1) for axis in (0, 1)]
    if isinstance(padding, str):
        option("conv2d", "padding", padding, ("same", "valid"))
        if padding == "same" and stride != (1, 1):
            raise ValueError(f"conv2d: got stride={stride}, expected 1 with padding='same'")
        total = reach if padding == "same" else [0, 0]
    else:
        total = [2 * size for size in arguments.pair("conv2d", "padding", padding, 0)]
    size = [(shape[2 + axis] + total[axis] - reach[axis] - 1) // stride[axis] + 1 for axis in (0, 1)]
    if min(size) < 1:
        raise ValueError(
            f"conv2d: got input of shape {shape}, expected at least {reach[0] + 1} x {reach[1] + 1} pixels with padding"
        )
    lopsided = (0, total[1] % 2, 0, total[0] % 2)
    conv = Convolution(stride, (total[0] // 2, total[1] // 2), dilation, int(groups))
    return conv, (shape[0], kernel[0], *size), lopsided if any(lopsided) else None


@export("F")
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims | str = 0,
    dilation: Dims = 1,
    groups: int = 1,
) -> Tensor:
    x, w = input._array, weight._array
    if len(x.shape) == 3:
        return shapes.squeeze(conv2d(shapes.unsqueeze(input, 0), weight, bias, stride, padding, dilation, groups), 0)
    if list in (type(stride), type(padding), type(dilation)):
        stride, padding, dilation = map(arguments.hashable, (stride, padding, dilation))
    conv, shape, lopsided = _plan(x.shape, w.shape, stride, padding, dilation, groups)
    backend, dtype = x.backend, autocasting.lowered(x)
    if w.backend is not backend or autocasting.lowered(w) is not dtype or not dtype.is_floating_point:
        arguments.same_device("conv2d", arguments.floating("conv2d", x), w)
        raise TypeError(f"conv2d: got input of {x.dtype}, expected the weight's {w.dtype}. Convert it with .to().")
    if lopsided is not None:
        input = pad(input, lopsided)
        x = input._array
    if x.dtype is not dtype:
        x = compute.copy(x, layout.channels_last(x.shape), dtype)
    if w.dtype is not dtype and w.dtype is not dtypes.float32:
        w = compute.cast(w, dtype)
    b = None if bias is None else checked_bias("conv2d", bias._array, x, shape[1])
    out = backend.conv2d(x, w, conv, shape)
    if b is not None:
        out = compute.plus_bias(out, compute.reshape(b, (shape[1], 1, 1)))
    x_shape, w_shape, w_type, b_type = x.shape, w.shape, w.dtype, (b or w).dtype

    def rule(grad: Array, needs: Sequence[bool], x: Any, w: Any) -> tuple[Array | None, ...]:
        # The bias comes first, so that the kernel which makes `grad` can sum it on the way.
        grad_b = compute.reshape(backend.reduce("sum", grad, (0, 2, 3), b_type), shape[1:2]) if needs[2] else None
        grad_w = backend.conv2d_weight_gradient(grad, x, conv, w_shape, w_type) if needs[1] else None
        grad_x = backend.conv2d_input_gradient(grad, w, conv, x_shape) if needs[0] else None
        return grad_x, grad_w, grad_b

    saved = (x if weight._requires_grad else None, w if input._requires_grad else None)
    return result("conv2d", out, (input, weight, bias), rule, saved)
