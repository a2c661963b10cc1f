"""The layers as functions."""

from __future__ import annotations

from hangsafe._base.checks import keywords
from hangsafe._tensor.ops import norm
from hangsafe._tensor.ops.activations import (
    dropout,
    dropout2d,
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    mish,
    relu,
    relu6,
    silu,
    softmax,
    softplus,
)
from hangsafe._tensor.ops.convolution import conv2d, pad
from hangsafe._tensor.ops.functions import sigmoid, tanh
from hangsafe._tensor.ops.losses import cross_entropy, mse_loss, nll_loss, one_hot
from hangsafe._tensor.ops.pooling import adaptive_avg_pool2d, adaptive_max_pool2d, avg_pool2d, interpolate, max_pool2d
from hangsafe._tensor.ops.products import linear
from hangsafe._tensor.tensor import Tensor

__all__ = [
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "dropout",
    "dropout2d",
    "elu",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "interpolate",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mish",
    "mse_loss",
    "nll_loss",
    "one_hot",
    "pad",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]


@keywords
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    return norm.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
