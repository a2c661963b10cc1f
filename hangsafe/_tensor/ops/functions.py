"""Elementwise functions of one tensor."""

from __future__ import annotations

import math

from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.compute import map as each
from hangsafe._tensor.ops.elementwise import Derivative, Unary, unary
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0


def _function(
    op: str, derivative: Derivative | None, saves: str = "input", to_float: bool = True, places: str = "hs Tensor"
) -> Unary:
    def function(input: Tensor) -> Tensor:
        return unary(op, input, derivative, saves, to_float)

    function.__name__ = function.__qualname__ = op
    return export(places, inplace=derivative is not None)(function)


def _rounding(op: str) -> Unary:
    def function(input: Tensor) -> Tensor:
        return _rounded(op, input)

    function.__name__ = function.__qualname__ = op
    return export(inplace=True)(function)


def _rounded(op: str, input: Tensor) -> Tensor:
    return unary(op if input._array.dtype.is_floating_point else "copy", input, _flat, "", to_float=False)


def _bell(grad: Array, x: Array, sign: int, height: float) -> Array:
    """grad * height * exp(sign * x * x)"""
    power = each("mul", each("mul", x, sign, dtype=dtypes.working(x.dtype)), x)
    return each("mul", grad, each("mul", each("exp", power), height))


def _flat(grad: Array) -> Array:
    return grad.backend.map("where", (False, grad, 0), grad.shape, grad.dtype)


@export(inplace=True, aliases="negative")
def neg(input: Tensor) -> Tensor:
    if input._array.dtype is dtypes.bool_:
        raise TypeError("neg: got a tensor of hangsafe.bool, expected numbers. Invert a mask with ~.")
    return unary("neg", input, lambda grad: each("neg", grad), "", to_float=False)


@export(inplace=True)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    if not decimals:
        return _rounded("round", input)
    wide, scale = input.to(dtypes.working(input.dtype)), 10 ** max(decimals, -decimals)
    return (round(wide * scale) / scale if decimals > 0 else round(wide / scale) * scale).to(input.dtype)


abs: Unary = _function("abs", lambda grad, x: each("mul", grad, each("sign", x)), to_float=False)
sign: Unary = _function("sign", _flat, "", to_float=False)
reciprocal: Unary = _function("reciprocal", lambda grad, y: each("neg", each("mul", grad, each("mul", y, y))), "output")
sqrt: Unary = _function("sqrt", lambda grad, y: each("div", grad, each("mul", y, 2)), "output")
rsqrt: Unary = _function("rsqrt", lambda grad, y: each("mul", each("mul", grad, -0.5), each("pow", y, 3)), "output")
exp: Unary = _function("exp", lambda grad, y: each("mul", grad, y), "output")
log: Unary = _function("log", lambda grad, x: each("div", grad, x))
log1p: Unary = _function("log1p", lambda grad, x: each("div", grad, each("add", x, 1)))
log2: Unary = _function("log2", lambda grad, x: each("div", grad, each("mul", x, math.log(2))))
log10: Unary = _function("log10", lambda grad, x: each("div", grad, each("mul", x, math.log(10))))
expm1: Unary = _function("expm1", lambda grad, x: each("mul", grad, each("exp", x)))
erf: Unary = _function("erf", lambda grad, x: _bell(grad, x, -1, _ERF_SLOPE))
erfc: Unary = _function("erfc", lambda grad, x: _bell(grad, x, -1, -_ERF_SLOPE))
erfinv: Unary = _function("erfinv", lambda grad, y: _bell(grad, y, 1, 1 / _ERF_SLOPE), "output")
sin: Unary = _function("sin", lambda grad, x: each("mul", grad, each("cos", x)))
cos: Unary = _function("cos", lambda grad, x: each("neg", each("mul", grad, each("sin", x))))
sigmoid: Unary = _function("sigmoid", lambda grad, y: each("sigmoid_backward", grad, y), "output", places="hs Tensor F")
tanh: Unary = _function("tanh", lambda grad, y: each("tanh_backward", grad, y), "output", places="hs Tensor F")
floor: Unary = _rounding("floor")
ceil: Unary = _rounding("ceil")
isnan: Unary = _function("isnan", None, to_float=False)
isinf: Unary = _function("isinf", None, to_float=False)
isfinite: Unary = _function("isfinite", None, to_float=False)
