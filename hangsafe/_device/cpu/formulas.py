"""What each elementwise op computes, on NumPy values of one type. No formula changes or returns an operand."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hangsafe._device.cpu.array import Values, zero_unless

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
# Abramowitz and Stegun's formula 7.1.26, highest power first: erfc to within 1.5e-7.
_ERFC_RATE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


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


def _normal_cdf(x: Values) -> Values:
    z = x * math.sqrt(0.5)
    if x.dtype == np.float64:  # NumPy has no erf, and the approximation only suits float32
        return 0.5 * np.fromiter(map(math.erfc, np.ravel(-z)), np.float64, x.size).reshape(x.shape)
    t = 1 / (1 + _ERFC_RATE * np.abs(z))
    series = _ERFC_TERMS[0] * t
    for term in _ERFC_TERMS[1:]:
        series += term
        series *= t
    tail = 0.5 * series * np.exp(-z * z)
    return tail + zero_unless(x > 0, 1 - 2 * tail)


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
