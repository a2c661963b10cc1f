"""Normalisation by each sample's own statistics. Batch normalisation is in `norm`."""

from __future__ import annotations

import math

from hangsafe._device import dtypes
from hangsafe._device.layout import Shape
from hangsafe._tensor import autocasting
from hangsafe._tensor.ops import arguments
from hangsafe._tensor.ops.arguments import Dims
from hangsafe._tensor.ops.padding import pad
from hangsafe._tensor.ops.precision import in_full_precision, widened
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


def _standardized(input: Tensor, axes: Shape, eps: float) -> Tensor:
    wide = widened(input)
    return _over_root_mean_square(wide - wide.mean(axes, True), axes, eps)


def _over_root_mean_square(input: Tensor, axes: Shape, eps: float) -> Tensor:
    return input * ((input * input).mean(axes, True) + eps).rsqrt()


def _affine(op: str, out: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Shape, later: int = 0) -> Tensor:
    """`weight` and `bias` have `shape`, and are the same across the `later` last dimensions."""
    for name, tensor, apply in (("weight", weight, Tensor.mul), ("bias", bias, Tensor.add)):
        if tensor is not None:
            if tensor.shape != shape:
                raise ValueError(f"{op}: got a {name} of shape {tensor.shape}, expected {shape}")
            out = apply(out, tensor.reshape(shape + (1,) * later) if later else tensor)
    return out


def _last_axes(op: str, input: Tensor, normalized_shape: Dims) -> tuple[Shape, Shape]:
    shape = arguments.sizes(op, normalized_shape)
    if not shape or arguments.floating(op, input._array).shape[-len(shape) :] != shape:
        raise ValueError(f"{op}: got input of shape {input.shape}, expected one that ends in {shape}")
    return shape, tuple(range(-len(shape), 0))


@export("hs F")
def layer_norm(
    input: Tensor, normalized_shape: Dims, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    shape, axes = _last_axes("layer_norm", input, normalized_shape)
    out = _affine("layer_norm", _standardized(input, axes, eps), weight, bias, shape)
    return out.to(autocasting.raised(input._array))


@export("hs F")
def rms_norm(input: Tensor, normalized_shape: Dims, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    shape, axes = _last_axes("rms_norm", input, normalized_shape)
    wide = widened(input)
    out = _over_root_mean_square(wide, axes, dtypes.finfo(wide.dtype).eps if eps is None else eps)
    return _affine("rms_norm", out, weight, None, shape).to(input.dtype)


@export("hs F")
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    shape = arguments.floating("group_norm", input._array).shape
    if len(shape) < 2 or num_groups < 1 or shape[1] % num_groups:
        raise ValueError(f"group_norm: got input of shape {shape}, expected (N, C, ...), with {num_groups} dividing C")
    groups = input.unflatten(1, (num_groups, shape[1] // num_groups))
    out = _standardized(groups, tuple(range(2, groups.ndim)), eps).reshape(shape)
    return _affine("group_norm", out, weight, bias, shape[1:2], len(shape) - 2).to(autocasting.raised(input._array))


@export("F")
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    shape = arguments.floating("instance_norm", input._array).shape
    axes = tuple(range(2, len(shape)))
    if not axes or (use_input_stats and math.prod(shape[2:]) == 1):
        raise ValueError(f"instance_norm: got input of shape {shape}, expected (N, C, ...), with several positions")
    if use_input_stats:
        out, values = _standardized(input, axes, eps), widened(input.detach())
        for running, statistic in ((running_mean, Tensor.mean), (running_var, Tensor.var)):
            if running is not None:
                running.copy_(running.lerp(statistic(values, axes).mean(0), momentum))
    elif running_mean is None or running_var is None:
        raise ValueError("instance_norm: expected running_mean and running_var, since use_input_stats is False")
    else:
        out = _affine("instance_norm", widened(input), None, -running_mean, shape[1:2], len(axes))
        out = _affine("instance_norm", out, (widened(running_var) + eps).rsqrt(), None, shape[1:2], len(axes))
    return _affine("instance_norm", out, weight, bias, shape[1:2], len(axes)).to(input.dtype)


@export("F")
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    if len(arguments.floating("local_response_norm", input._array).shape) < 3:
        raise ValueError(f"local_response_norm: got input of shape {input.shape}, expected (N, C, L, ...)")
    squares = pad(widened(input).square(), (0, 0) * (input.ndim - 2) + (size // 2, (size - 1) // 2))
    return (input / (squares.unfold(1, size, 1).mean(-1) * alpha + k) ** beta).to(input.dtype)


@export("F")
@in_full_precision
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    return input / input.norm(p, dim, True).clamp(min=eps)
