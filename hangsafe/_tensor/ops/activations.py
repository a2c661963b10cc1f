"""Activations, softmax and dropout."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hangsafe._base import capturing
from hangsafe._base.checks import option
from hangsafe._device import compute, dtypes
from hangsafe._device.array import Array
from hangsafe._device.compute import map as each
from hangsafe._device.dtypes import DType
from hangsafe._tensor import autocasting, fusion
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import arguments, shapes
from hangsafe._tensor.ops.elementwise import unary
from hangsafe._tensor.ops.inplace import update
from hangsafe._tensor.ops.precision import in_floats
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_relu_derivative = partial(each, "relu_backward")


def _relu(input: Tensor) -> Tensor:
    if input._pending is not None:
        fused = fusion.fuse("relu", input)
        if fused is not None:
            return fused
    return unary("relu", input, _relu_derivative, "output", to_float=False)


@export("hs Tensor F")
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return relu_(input) if inplace else _relu(input)


@export("hs Tensor F")
def relu_(input: Tensor) -> Tensor:
    return update("relu_", input, _relu, kernel="relu")


def _run(op: str, input: Tensor, inplace: bool, function: Callable[[Tensor], Tensor]) -> Tensor:
    return update(op, input, function) if inplace else function(input)


def _activate(op: str, input: Tensor, inplace: bool, *constants: float) -> Tensor:
    arguments.floating(op, input._array)
    numbers = [arguments.scalar(op, constant) for constant in constants]
    return _run(op, input, inplace, lambda x: unary(op, x, partial(each, f"{op}_backward"), constants=numbers))


@export("F")
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _activate("leaky_relu", input, inplace, negative_slope)


@export("F")
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _activate("elu", input, inplace, alpha)


@export("F")
def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return leaky_relu(input, negative_slope, True)


@export("F")
def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    return elu(input, alpha, True)


@export("F")
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    option("gelu", "approximate", approximate, ("none", "tanh"))
    return _activate("gelu" if approximate == "none" else "gelu_tanh", input, False)


@export("F")
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate("silu", input, inplace)


@export("F")
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate("mish", input, inplace)


@export("F")
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate("hardsigmoid", input, inplace)


@export("F")
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _activate("hardswish", input, inplace)


def _softplus_derivative(grad: Array, x: Array, beta: float, threshold: float) -> Array:
    scaled = each("mul", x, beta, dtype=dtypes.working(x.dtype))
    return compute.where(each("gt", scaled, threshold), grad, each("mul", grad, each("sigmoid", scaled)), grad.dtype)


@export("F")
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    arguments.floating("softplus", input._array)
    return unary("softplus", input, _softplus_derivative, constants=(float(beta), float(threshold)))


def _hardtanh_derivative(grad: Array, x: Array, low: float, high: float) -> Array:
    return compute.where(each("bitwise_or", each("le", x, low), each("ge", x, high)), 0, grad, grad.dtype)


@export("F")
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if min_val > max_val:
        raise ValueError(f"hardtanh: got min_val={min_val} and max_val={max_val}, expected the lower one first")
    number = float if input._array.dtype.is_floating_point else int
    bounds = (number(min_val), number(max_val))
    return _run("hardtanh", input, inplace, lambda x: unary("clamp", x, _hardtanh_derivative, "input", False, bounds))


@export("F")
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0, 6, inplace)


@export("F")
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _run("celu", input, inplace, in_floats(lambda x: elu(x / alpha) * alpha))


@export("F")
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return _run("selu", input, inplace, in_floats(lambda x: elu(x, _SELU_ALPHA) * _SELU_SCALE))


@export("F")
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return _run("threshold", input, inplace, lambda x: x.masked_fill(x <= threshold, value))


@export("F")
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    if weight.ndim > 1 or weight.numel() not in (1, *input.shape[1:2]):
        raise ValueError(
            f"prelu: got a weight of shape {weight.shape}, expected one value or one for each channel of {input.shape}"
        )
    slopes = weight.to(input.dtype).reshape((-1,) + (1,) * (input.ndim - 2) if weight.numel() > 1 else ())
    return input.where(input > 0, input * slopes)


@export("F")
@in_floats
def glu(input: Tensor, dim: int = -1) -> Tensor:
    if input.shape[arguments.axis_of("glu", input, dim)] % 2:
        raise ValueError(f"glu: got shape {input.shape}, expected an even size in dimension {dim}")
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


@export("F")
def logsigmoid(input: Tensor) -> Tensor:
    return -softplus(-input, threshold=40)  # past that, float64 cannot tell softplus from its input


@export("F")
@in_floats
def softsign(input: Tensor) -> Tensor:
    return input / (1 + input.abs())


@export("F")
@in_floats
def tanhshrink(input: Tensor) -> Tensor:
    return input - input.tanh()


@export("F")
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return input.masked_fill(input.abs() <= lambd, 0)


@export("F")
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    if lambd < 0:
        raise ValueError(f"softshrink: got lambd={lambd}, expected 0 or more")
    return input - input.clamp(-lambd, lambd)


def _softmax(op: str, input: Tensor, dim: int | None, dtype: DType | None) -> Tensor:
    x = input._array
    dtype = arguments.element_type(op, dtype, autocasting.raised(x))
    if not dtype.is_floating_point:
        raise TypeError(f"{op}: got {dtype}, expected a floating-point type. Convert it with .float().")
    if dim is None:  # PyTorch's choice, which older models rely on
        dim = 0 if len(x.shape) in (0, 1, 3) else 1
        warnings.warn(f"{op}: got no `dim`, so it is {dim}. Pass the one that is meant.", stacklevel=4)
    axes = (arguments.axis(op, dim, len(x.shape)),)
    if not x.shape:
        return shapes.reshaped(_softmax(op, shapes.reshaped(input, (1,)), 0, dtype), ())
    backend, wide = x.backend, dtypes.working(dtype)
    if 0 in x.shape:
        out = backend.empty(x.shape, dtype)
    else:
        shifted = each("sub", x, backend.reduce("max", x, axes, x.dtype), dtype=wide)
        powers = each("exp", shifted)
        total = backend.reduce("sum", powers, axes, wide)
        out = each("div", powers, total, dtype=dtype) if op == "softmax" else _minus_log(shifted, total, dtype)

    def rule(grad: Array, needs: Sequence[bool], out: Array) -> tuple[Array]:
        if op == "softmax":
            mean = backend.reduce("sum", each("mul", grad, out, dtype=wide), axes, wide)
            return (each("mul", out, each("sub", grad, mean, dtype=wide)),)
        return (each("sub", grad, each("mul", each("exp", out, dtype=wide), backend.reduce("sum", grad, axes, wide))),)

    return result(op, out, (input,), rule, (out,))


def _minus_log(x: Array, total: Array, dtype: DType) -> Array:
    return each("sub", x, each("log", total), dtype=dtype)


@export("hs Tensor F")
def softmax(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    return _softmax("softmax", input, dim, dtype)


@export("hs Tensor F")
def log_softmax(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    return _softmax("log_softmax", input, dim, dtype)


@export("F")
def softmin(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    return _softmax("softmax", -input, dim, dtype)


def _drops(op: str, input: Tensor, p: float, training: bool) -> bool:
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: got p={p}, expected a probability from 0 to 1")
    if not training or p == 0:
        return False
    if arguments.floating(op, input._array).backend.type == "cpu":
        capturing.refuse(f"{op} on the CPU", "move the tensor to the GPU")
    return True


def _dropout(input: Tensor, p: float) -> Tensor:
    if p == 1:
        return input * 0
    out, kept = input._array.backend.dropout(input._array, p)

    def rule(grad: Array, needs: Sequence[bool], kept: Any) -> tuple[Array]:
        return (grad.backend.dropout_backward(grad, p, kept),)

    return result("dropout", out, (input,), rule, (kept,))


@export("F")
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not _drops("dropout", input, p, training):
        return input
    return _run("dropout", input, inplace, lambda x: _dropout(x, float(p)))


@export("F")
def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """Drops to SELU's lowest value, and then restores a mean of 0 and a variance of 1."""
    if not _drops("alpha_dropout", input, p, training):
        return input
    lowest, dropped = -_SELU_ALPHA * _SELU_SCALE, _dropout(input.new_ones(input.shape), float(p)) == 0
    scale = ((1 - p) * (1 + p * lowest**2)) ** -0.5 if p < 1 else 0.0
    return _run("alpha_dropout", input, inplace, lambda x: (x.masked_fill(dropped, lowest) - p * lowest) * scale)


def _channel_dropout(op: str, input: Tensor, p: float, training: bool, inplace: bool, rank: int) -> Tensor:
    """The last `rank` dimensions are dropped or kept together."""
    if not _drops(op, input, p, training):
        return input
    ones = input.new_ones(input.shape[: input.ndim - rank] + (1,) * rank)
    return _run(op, input, inplace, lambda x: x * _dropout(ones, float(p)))


@export("F")
def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels."""
    if input.ndim not in (2, 3):
        raise ValueError(f"dropout1d: got input of shape {input.shape}, expected (N, C, L) or (C, L)")
    return _channel_dropout("dropout1d", input, p, training, inplace, 1)


@export("F")
def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels."""
    if input.ndim not in (2, 3, 4):
        raise ValueError(f"dropout2d: got input of shape {input.shape}, expected (N, C, H, W) or (N, C, L)")
    return _channel_dropout("dropout2d", input, p, training, inplace, input.ndim - 2)


@export("F")
def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drops whole channels."""
    if input.ndim not in (4, 5):
        raise ValueError(f"dropout3d: got input of shape {input.shape}, expected (N, C, D, H, W) or (C, D, H, W)")
    return _channel_dropout("dropout3d", input, p, training, inplace, 3)
