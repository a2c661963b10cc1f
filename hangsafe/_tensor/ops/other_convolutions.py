"""Transposed convolutions, and those of one and three dimensions. Each is a single convolution of two dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hangsafe._device import compute
from hangsafe._device.array import Array
from hangsafe._device.interface import Convolution
from hangsafe._device.layout import Shape
from hangsafe._tensor import autocasting
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import arguments, creation
from hangsafe._tensor.ops.arguments import Dims
from hangsafe._tensor.ops.convolution import conv2d
from hangsafe._tensor.ops.padding import pad, windows
from hangsafe._tensor.ops.products import checked_bias
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


def _check_ranks(op: str, input: Tensor, weight: Tensor, rank: int) -> None:
    if input.ndim not in (rank + 1, rank + 2) or weight.ndim != rank + 2 or 0 in weight.shape:
        raise ValueError(
            f"{op}: got input of shape {input.shape} and a weight of shape {weight.shape}, expected {rank + 2} "
            "dimensions in each; the input may lack the first"
        )


def _options(op: str, rank: int, **given: Dims) -> list[Shape]:
    return [arguments.per_axis(op, name, value, rank, 0 if "padding" in name else 1) for name, value in given.items()]


@export("F")
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims | str = 0,
    dilation: Dims = 1,
    groups: int = 1,
) -> Tensor:
    _check_ranks("conv1d", input, weight, 1)
    steps, gaps = _options("conv1d", 1, stride=stride, dilation=dilation)
    margins = padding if isinstance(padding, str) else (0, *_options("conv1d", 1, padding=padding)[0])
    return conv2d(input.unsqueeze(-2), weight.unsqueeze(-2), bias, (1, *steps), margins, (1, *gaps), groups).squeeze(-2)


@export("F")
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims | str = 0,
    dilation: Dims = 1,
    groups: int = 1,
) -> Tensor:
    """The planes that a window covers become channels, which takes a copy of the input for each of them."""
    _check_ranks("conv3d", input, weight, 3)
    if input.ndim == 4:
        return conv3d(input.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    steps, gaps = _options("conv3d", 3, stride=stride, dilation=dilation)
    margins: Dims | str
    if isinstance(padding, str):
        if padding == "same" and steps[0] != 1:
            raise ValueError(f"conv3d: got stride={stride}, expected 1 with padding='same'")
        total, margins = gaps[0] * (weight.shape[2] - 1) * (padding == "same"), padding
    else:
        depth, *margins = _options("conv3d", 3, padding=padding)[0]
        total = 2 * depth
    if total:
        input = pad(input, (0, 0, 0, 0, total // 2, total - total // 2))
    planes = windows(input, 2, weight.shape[2], steps[0], gaps[0]).permute(0, 2, 1, 5, 3, 4)
    out = conv2d(planes.flatten(2, 3).flatten(0, 1), weight.flatten(1, 2), bias, steps[1:], margins, gaps[1:], groups)
    return out.unflatten(0, planes.shape[:2]).transpose(1, 2)


def _transposed_size(op: str, input: Tensor, weight: Tensor, options: Sequence[Shape], groups: int) -> Shape:
    stride, padding, extra, dilation = options
    if input.shape[1] != len(weight) or groups < 1 or len(weight) % groups:
        raise ValueError(
            f"{op}: got input of shape {input.shape} and groups={groups}, expected the {len(weight)} channels of a "
            f"weight of shape {weight.shape}, in equal groups"
        )
    if any(more >= max(step, gap) for more, step, gap in zip(extra, stride, dilation, strict=True)):
        raise ValueError(f"{op}: got output_padding={extra}, expected less than the stride or the dilation")
    size = tuple(
        (length - 1) * step - 2 * margin + gap * (width - 1) + more + 1
        for length, width, step, margin, more, gap in zip(input.shape[2:], weight.shape[2:], *options, strict=True)
    )
    if min(size) < 1:
        raise ValueError(f"{op}: got padding={padding}, which leaves nothing of input of shape {input.shape}")
    return size


@export("F")
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims = 0,
    output_padding: Dims = 0,
    groups: int = 1,
    dilation: Dims = 1,
) -> Tensor:
    """The gradient of `conv2d` with respect to its input."""
    op = "conv_transpose2d"
    _check_ranks(op, input, weight, 2)
    if input.ndim == 3:
        return conv_transpose2d(input[None], weight, bias, stride, padding, output_padding, groups, dilation)[0]
    options: list[Any] = _options(
        op, 2, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation
    )
    shape = (len(input), weight.shape[1] * groups, *_transposed_size(op, input, weight, options, groups))
    conv = Convolution(options[0], options[1], options[3], groups)
    down, across = (more // step for more, step in zip(options[2], conv.stride, strict=True))
    if down or across:  # so that the input has the size which `conv2d` would give for the result
        input = pad(input, (0, across, 0, down))
    x, w = arguments.floating(op, input._array), weight._array
    arguments.same_device(op, x, w)
    backend, dtype = x.backend, autocasting.lowered(x)
    if autocasting.lowered(w) is not dtype:
        raise TypeError(f"{op}: got input of {x.dtype}, expected the weight's {w.dtype}. Convert it with .to().")
    x, w = compute.cast(x, dtype), compute.cast(w, dtype)

    def rule(grad: Array, needs: Sequence[bool], x: Array, w: Array) -> tuple[Array | None, ...]:
        return (
            backend.conv2d(grad, w, conv, x.shape) if needs[0] else None,
            backend.conv2d_weight_gradient(x, grad, conv, w.shape, dtype) if needs[1] else None,
        )

    return _with_bias(
        op, result(op, backend.conv2d_input_gradient(x, w, conv, shape), (input, weight), rule, (x, w)), bias
    )


def _with_bias(op: str, out: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return out
    checked_bias(op, bias._array, out._array, out.shape[1])
    return out + bias.to(out.dtype).reshape(-1, *[1] * (out.ndim - 2))


@export("F")
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims = 0,
    output_padding: Dims = 0,
    groups: int = 1,
    dilation: Dims = 1,
) -> Tensor:
    op = "conv_transpose1d"
    _check_ranks(op, input, weight, 1)
    steps, margins, extra, gaps = _options(
        op, 1, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation
    )
    images, filters = input.unsqueeze(-2), weight.unsqueeze(-2)
    return conv_transpose2d(images, filters, bias, (1, *steps), (0, *margins), (0, *extra), groups, (1, *gaps)).squeeze(
        -2
    )


@export("F")
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims = 0,
    output_padding: Dims = 0,
    groups: int = 1,
    dilation: Dims = 1,
) -> Tensor:
    """Each plane of the input gives one for each of the kernel's, and those are added where they belong."""
    op = "conv_transpose3d"
    _check_ranks(op, input, weight, 3)
    if input.ndim == 4:
        return conv_transpose3d(input[None], weight, bias, stride, padding, output_padding, groups, dilation)[0]
    options = _options(op, 3, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation)
    steps, margins, extra, gaps = options
    depth = _transposed_size(op, input, weight, options, groups)[0]
    images, filters = input.transpose(1, 2).flatten(0, 1), weight.flatten(1, 2)
    planes = conv_transpose2d(images, filters, None, steps[1:], margins[1:], extra[1:], groups, gaps[1:])
    planes = planes.unflatten(1, (-1, weight.shape[2])).unflatten(0, (len(input), input.shape[2]))
    planes = planes.transpose(1, 2).flatten(2, 3)
    starts, taps = (creation.arange(each.shape[2], device=input.device) for each in (input, weight))
    out = planes.new_zeros(compute.replaced(planes.shape, 2, depth + 2 * margins[0]))
    out = out.index_add(2, (starts.unsqueeze(1) * steps[0] + taps * gaps[0]).ravel(), planes)
    return _with_bias(op, out.narrow(2, margins[0], depth), bias)
