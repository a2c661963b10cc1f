"""Ways to fill a parameter. Each works in place, outside autograd, and returns its tensor."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import hangsafe as hs
from hangsafe._base.checks import keywords, option
from hangsafe._device import dtypes
from hangsafe._tensor.tensor import Tensor

__all__ = [
    "calculate_gain",
    "constant_",
    "ones_",
    "zeros_",
    "uniform_",
    "normal_",
    "trunc_normal_",
    "xavier_uniform_",
    "xavier_normal_",
    "kaiming_uniform_",
    "kaiming_normal_",
    "orthogonal_",
    "eye_",
    "dirac_",
]

_GAINS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "sigmoid"), 1.0),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


@keywords
def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    option("calculate_gain", "nonlinearity", nonlinearity, (*_GAINS, "leaky_relu"))
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else param
        return math.sqrt(2 / (1 + slope**2))
    return _GAINS[nonlinearity]


@keywords
def constant_(tensor: Tensor, val: float) -> Tensor:
    with hs.no_grad():
        return tensor.fill_(val)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


@keywords
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    if not a <= b:
        raise ValueError(f"uniform_: got a={a} and b={b}, expected a <= b")
    return _fill(tensor, hs.rand(tensor.shape, **_like("uniform_", tensor)) * (b - a) + a)


@keywords
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    if not std >= 0:
        raise ValueError(f"normal_: got std={std}, expected 0 or more")
    return _fill(tensor, hs.randn(tensor.shape, **_like("normal_", tensor)) * std + mean)


@keywords
def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    """A normal distribution, restricted to the values from `a` to `b`."""
    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_: got std={std}, a={a} and b={b}, expected std > 0 and a < b")
    # Inverts a table of the distribution. Redrawing what falls outside might never end for bounds far in a tail.
    low, high = (a - mean) / std, (b - mean) / std
    peak = min(max(0.0, low), high)
    points = np.linspace(max(low, peak - 8), min(high, peak + 8), 8193)
    density = np.exp((peak**2 - points**2) / 2)
    cumulative = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    draws = hs.rand(tensor.shape, **_like("trunc_normal_", tensor)).numpy()
    return _fill(tensor, hs.tensor(np.interp(draws, cumulative / cumulative[-1], points) * std + mean))


@keywords
def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    bound = gain * math.sqrt(6 / sum(_fans("xavier_uniform_", tensor)))
    return uniform_(tensor, -bound, bound)


@keywords
def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return normal_(tensor, 0.0, gain * math.sqrt(2 / sum(_fans("xavier_normal_", tensor))))


@keywords
def kaiming_uniform_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    bound = math.sqrt(3) * _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


@keywords
def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    return normal_(tensor, 0.0, _kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity))


@keywords
def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Orthonormal rows or columns, whichever are fewer, with all axes after the first taken as one."""
    columns, _ = _fans("orthogonal_", tensor)
    rows = tensor.shape[0]
    draws = hs.randn((max(rows, columns), min(rows, columns)), **_like("orthogonal_", tensor)).numpy()
    q, r = np.linalg.qr(draws)
    q *= gain * np.sign(np.diag(r))  # the signs that QR picks are not evenly spread
    return _fill(tensor, hs.tensor((q.T if rows < columns else q).reshape(tensor.shape)))


def eye_(tensor: Tensor) -> Tensor:
    if tensor.ndim != 2:
        raise ValueError(f"eye_: got shape {tuple(tensor.shape)}, expected 2 dimensions")
    return _fill(tensor, hs.tensor(np.eye(tensor.shape[0], tensor.shape[1])))


@keywords
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """A convolution's weight that passes each channel through."""
    if tensor.ndim < 3 or tensor.shape[0] % groups:
        raise ValueError(f"dirac_: got shape {tuple(tensor.shape)}, expected a convolution's for {groups} groups")
    values, (outputs, inputs, *kernel) = np.zeros(tensor.shape), tensor.shape
    middle: Any = (..., *(size // 2 for size in kernel))
    values[middle] = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return _fill(tensor, hs.tensor(values))


# PyTorch's earlier and private names, which model files use.
constant, uniform, normal, orthogonal, eye = constant_, uniform_, normal_, orthogonal_, eye_
xavier_uniform, xavier_normal = xavier_uniform_, xavier_normal_
kaiming_uniform, kaiming_normal = kaiming_uniform_, kaiming_normal_
_no_grad_trunc_normal_, _no_grad_normal_, _no_grad_uniform_ = trunc_normal_, normal_, uniform_


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    return _fans("_calculate_fan_in_and_fan_out", tensor)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    option("kaiming initialisation", "mode", mode.lower(), ("fan_in", "fan_out"))
    return _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


def _like(caller: str, tensor: Tensor) -> dict[str, Any]:
    if not isinstance(tensor, Tensor) or not tensor.dtype.is_floating_point:
        got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{caller}: got {got}, expected a floating-point tensor")
    return {"dtype": dtypes.working(tensor.dtype), "device": tensor.device}


def _fill(tensor: Tensor, values: Tensor) -> Tensor:
    with hs.no_grad():
        return tensor.copy_(values)


def _fans(caller: str, tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ValueError(f"{caller}: got shape {tuple(tensor.shape)}, expected at least 2 dimensions")
    field = math.prod(tensor.shape[2:])
    return max(tensor.shape[1] * field, 1), max(tensor.shape[0] * field, 1)


def _kaiming_std(caller: str, tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    option(caller, "mode", mode, ("fan_in", "fan_out"))
    fan_in, fan_out = _fans(caller, tensor)
    return calculate_gain(nonlinearity, slope) / math.sqrt(fan_in if mode == "fan_in" else fan_out)
