"""What each elementwise op computes, on NumPy values of one type. No formula changes or returns an operand."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hangsafe._device.cpu.array import Values, zero_unless

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
# Polynomials that suit float32, highest power first. Numerical Recipes' for erfc, good to 1.2e-7 of its value:
_ERFC_TERMS = (0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418, 0.37409196,
               1.00002368, -1.26551223)  # fmt: skip
# erf's series, for up to 0.5:
_ERF_TERMS = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in reversed(range(6))]
# Giles's for erfinv, for up to 0.996:
_ERFINV_TERMS = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503,
                 -0.00417768164, 0.246640727, 1.50140941)  # fmt: skip


def _sign(x: Values) -> Values:
    return (x > 0) if x.dtype.kind == "b" else np.subtract(x > 0, x < 0, dtype=x.dtype)


def _rounding(ufunc: np.ufunc) -> Callable[[Values], Values]:
    return lambda x: ufunc(x) if x.dtype.kind == "f" else x.copy()


def _dividing(ufunc: np.ufunc) -> Callable[[Values, Values], Values]:
    def divide(x: Values, y: Values) -> Values:
        if y.dtype.kind != "f" and x.size and not y.all():
            raise ZeroDivisionError(f"{ufunc.__name__} got an integer divisor of zero")
        return ufunc(x, y)

    return divide


def _pow(x: Values, exponent: Values) -> Values:
    if exponent.ndim == 0 and exponent == 2:
        return x * x
    if x.dtype.kind != "i":
        return np.power(x, exponent)
    # NumPy refuses negative powers of integers. They truncate to zero, but for those of 1 and -1.
    negative = exponent < 0
    return zero_unless(~negative | (np.abs(x) == 1), np.power(x, np.where(negative, exponent & 1, exponent)))


def _sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


def _polynomial(terms: Sequence[float], x: Values) -> Values:
    total = terms[0] * x + terms[1]
    for term in terms[2:]:
        total *= x
        total += term
    return total


def _one_by_one(function: Callable[[float], float], x: Values) -> Values:
    """For float64, since NumPy has no error functions."""
    return np.fromiter(map(function, np.ravel(x).tolist()), x.dtype, x.size).reshape(x.shape)


def _erfc(x: Values) -> Values:
    if x.dtype == np.float64:
        return _one_by_one(math.erfc, x)
    t = 1 / (1 + np.abs(x) / 2)
    tail = t * np.exp(_polynomial(_ERFC_TERMS, t) - x * x)
    return tail + zero_unless(x < 0, 2 - 2 * tail)


def _erf(x: Values) -> Values:
    if x.dtype == np.float64:
        return _one_by_one(math.erf, x)
    return np.where(np.abs(x) < 0.5, x * _polynomial(_ERF_TERMS, x * x), 1 - _erfc(x))


def _erfinv(x: Values) -> Values:
    def exact(x: float) -> float:
        if not abs(x) < 1:
            return x * math.inf if abs(x) == 1 else math.nan
        return math.copysign(quantile((1 - abs(x)) / 2), x) / math.sqrt(2)

    quantile = statistics.NormalDist().inv_cdf
    out = np.array(x * _polynomial(_ERFINV_TERMS, -np.log((1 - x) * (1 + x)) - 2.5))
    beyond = ~(np.abs(x) < 0.996) | (x.dtype == np.float64)
    out[beyond] = _one_by_one(exact, x[beyond])
    return out


def _normal_cdf(x: Values) -> Values:
    return _erfc(x * -math.sqrt(0.5)) / 2


def _gelu_backward(grad: Values, x: Values) -> Values:
    density = np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return grad * (_normal_cdf(x) + x * density)


def _gelu_gate(x: Values) -> Values:
    return np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))


def _gelu_tanh_backward(grad: Values, x: Values) -> Values:
    gate = _gelu_gate(x)
    slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
    return grad * 0.5 * (1 + gate + x * (1 - gate * gate) * slope)


def _silu_backward(grad: Values, x: Values) -> Values:
    gate = _sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _mish_gate(x: Values) -> Values:
    return np.tanh(np.log1p(np.exp(x)))


def _mish_backward(grad: Values, x: Values) -> Values:
    gate = _mish_gate(x)
    return grad * (gate + x * _sigmoid(x) * (1 - gate * gate))


def _hardsigmoid(x: Values) -> Values:
    return np.clip(x + 3, 0, 6) / 6


def _hardswish_backward(grad: Values, x: Values) -> Values:
    return np.where(x <= -3, 0, np.where(x < 3, grad * (x / 3 + 0.5), grad))


def _softplus(x: Values, beta: Values, threshold: Values) -> Values:
    scaled = x * beta
    return np.where(scaled > threshold, x, np.log1p(np.exp(scaled)) / beta)


FORMULAS: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.absolute,
    "sign": _sign,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "log2": np.log2,
    "log10": np.log10,
    "erf": _erf,
    "erfc": _erfc,
    "erfinv": _erfinv,
    "sin": np.sin,
    "cos": np.cos,
    "floor": _rounding(np.floor),
    "ceil": _rounding(np.ceil),
    "round": _rounding(np.rint),
    "bitwise_not": np.invert,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
    "relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_tanh": lambda x: 0.5 * x * (1 + _gelu_gate(x)),
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * _mish_gate(x),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.true_divide,
    "floor_divide": _dividing(np.floor_divide),
    "remainder": _dividing(np.remainder),
    "pow": _pow,
    "atan2": np.arctan2,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "relu_backward": lambda grad, y: zero_unless(~(y <= 0), grad),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "gelu_backward": _gelu_backward,
    "gelu_tanh_backward": _gelu_tanh_backward,
    "silu_backward": _silu_backward,
    "mish_backward": _mish_backward,
    "hardsigmoid_backward": lambda grad, x: zero_unless(np.abs(x) < 3, grad / 6),
    "hardswish_backward": _hardswish_backward,
    "where": np.where,
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "softplus": _softplus,
    "leaky_relu_backward": lambda grad, x, slope: np.where(x > 0, grad, grad * slope),
    "elu_backward": lambda grad, x, alpha: np.where(x > 0, grad, grad * alpha * np.exp(x)),
}
