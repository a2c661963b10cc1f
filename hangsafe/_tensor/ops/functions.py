"""Elementwise functions of one tensor."""

from __future__ import annotations

from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.compute import map as each
from hangsafe._tensor.ops.elementwise import Derivative, Unary, unary
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


def _function(
    op: str, derivative: Derivative | None, saves: str = "input", to_float: bool = True, places: str = "hs Tensor"
) -> Unary:
    def function(input: Tensor) -> Tensor:
        return unary(op, input, derivative, saves, to_float)

    function.__name__ = function.__qualname__ = op
    return export(places)(function)


def _rounding(op: str) -> Unary:
    def function(input: Tensor) -> Tensor:
        return unary(op if input._array.dtype.is_floating_point else "copy", input, _flat, "", to_float=False)

    function.__name__ = function.__qualname__ = op
    return export(function)


def _flat(grad: Array) -> Array:
    return grad.backend.map("where", (False, grad, 0), grad.shape, grad.dtype)


@export
def neg(input: Tensor) -> Tensor:
    if input._array.dtype is dtypes.bool_:
        raise TypeError("neg: got a tensor of hangsafe.bool, expected numbers. Invert a mask with ~.")
    return unary("neg", input, lambda grad: each("neg", grad), "", to_float=False)


abs: Unary = _function("abs", lambda grad, x: each("mul", grad, each("sign", x)), to_float=False)
sign: Unary = _function("sign", _flat, "", to_float=False)
reciprocal: Unary = _function("reciprocal", lambda grad, y: each("neg", each("mul", grad, each("mul", y, y))), "output")
sqrt: Unary = _function("sqrt", lambda grad, y: each("div", grad, each("mul", y, 2)), "output")
rsqrt: Unary = _function("rsqrt", lambda grad, y: each("mul", each("mul", grad, -0.5), each("pow", y, 3)), "output")
exp: Unary = _function("exp", lambda grad, y: each("mul", grad, y), "output")
log: Unary = _function("log", lambda grad, x: each("div", grad, x))
log1p: Unary = _function("log1p", lambda grad, x: each("div", grad, each("add", x, 1)))
sin: Unary = _function("sin", lambda grad, x: each("mul", grad, each("cos", x)))
cos: Unary = _function("cos", lambda grad, x: each("neg", each("mul", grad, each("sin", x))))
sigmoid: Unary = _function("sigmoid", lambda grad, y: each("sigmoid_backward", grad, y), "output", places="hs Tensor F")
tanh: Unary = _function("tanh", lambda grad, y: each("tanh_backward", grad, y), "output", places="hs Tensor F")
floor: Unary = _rounding("floor")
ceil: Unary = _rounding("ceil")
round: Unary = _rounding("round")
isnan: Unary = _function("isnan", None, to_float=False)
isinf: Unary = _function("isinf", None, to_float=False)
isfinite: Unary = _function("isfinite", None, to_float=False)
