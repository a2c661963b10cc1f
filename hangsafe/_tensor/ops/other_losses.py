"""Losses that are written in terms of other ops."""

from __future__ import annotations

import warnings

from hangsafe._base.checks import option
from hangsafe._tensor.ops import activations, contractions, formulas
from hangsafe._tensor.ops.arithmetic import where
from hangsafe._tensor.ops.precision import in_full_precision
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

REDUCTIONS = ("mean", "sum", "none")


def reduced(op: str, losses: Tensor, reduction: str) -> Tensor:
    option(op, "reduction", reduction, REDUCTIONS)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _errors(op: str, input: Tensor, target: Tensor) -> Tensor:
    errors = input - target
    if target.shape != input.shape:
        problem = f"{op}: got a target of shape {target.shape}, expected the input's {input.shape}"
        warnings.warn(f"{problem}. They are broadcast, which is seldom what is meant.", stacklevel=5)
    return errors


@export("F")
@in_full_precision
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return reduced("mse_loss", _errors("mse_loss", input, target).square(), reduction)


@export("F")
@in_full_precision
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return reduced("l1_loss", _errors("l1_loss", input, target).abs(), reduction)


def _huber(errors: Tensor, width: float) -> Tensor:
    size = errors.abs()
    return where(size < width, size * size / (2 * width), size - width / 2) if width else size


@export("F")
@in_full_precision
def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    if beta < 0:
        raise ValueError(f"smooth_l1_loss: got beta={beta}, expected 0 or more")
    return reduced("smooth_l1_loss", _huber(_errors("smooth_l1_loss", input, target), beta), reduction)


@export("F")
@in_full_precision
def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    if delta <= 0:
        raise ValueError(f"huber_loss: got delta={delta}, expected more than 0")
    return reduced("huber_loss", _huber(_errors("huber_loss", input, target), delta) * delta, reduction)


def _weighted(op: str, input: Tensor, target: Tensor, weight: Tensor | None) -> Tensor | float:
    if target.shape != input.shape:
        raise ValueError(f"{op}: got a target of shape {target.shape}, expected the input's {input.shape}")
    return 1.0 if weight is None else weight


@export("F")
@in_full_precision
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """As in PyTorch, the logarithms stop at -100, and the slope stays finite at 0 and 1. Outside those it is NaN."""
    scale, p = _weighted("binary_cross_entropy", input, target, weight), input.detach()
    losses = (target - 1) * (-p).log1p().clamp(min=-100) - target * p.log().clamp(min=-100)
    slope = (p - target.detach()) / (p * (1 - p)).clamp(min=1e-12)
    return reduced("binary_cross_entropy", (losses + (input - p) * slope) * scale, reduction)


@export("F")
@in_full_precision
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    op = "binary_cross_entropy_with_logits"
    scale, logs = _weighted(op, input, target, weight), activations.logsigmoid(input)
    if pos_weight is not None:
        logs = logs * ((pos_weight - 1) * target + 1)
    return reduced(op, ((1 - target) * input - logs) * scale, reduction)


@export("F")
@in_full_precision
def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    losses = target.exp() * (target - input) if log_target else formulas.xlogy(target, target) - target * input
    if reduction == "batchmean":
        return losses.sum() / (len(input) if input.shape else 1)
    return reduced("kl_div", losses, reduction)


@export("F")
@in_full_precision
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    return reduced("margin_ranking_loss", (margin - target * (input1 - input2)).clamp(min=0), reduction)


@export("F")
@in_full_precision
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    lengths = ((input1.square().sum(-1) + 1e-12) * (input2.square().sum(-1) + 1e-12)).sqrt()
    cosine = (input1 * input2).sum(-1) / lengths
    losses = where(target == 1, 1 - cosine, where(target == -1, (cosine - margin).clamp(min=0), 0))
    return reduced("cosine_embedding_loss", losses, reduction)


@export("F")
@in_full_precision
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    near, far = (contractions.pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = far.minimum(contractions.pairwise_distance(positive, negative, p, eps))
    return reduced("triplet_margin_loss", (margin + near - far).clamp(min=0), reduction)


@export("F")
@in_full_precision
def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    losses = binary_cross_entropy_with_logits(input, target, weight, reduction="none")
    return reduced("multilabel_soft_margin_loss", losses.mean(-1), reduction)


@export("F")
@in_full_precision
def hinge_embedding_loss(input: Tensor, target: Tensor, margin: float = 1.0, *, reduction: str = "mean") -> Tensor:
    losses = where(target != 1, (margin - input).clamp(min=0), 0) + where(target != -1, input, 0)
    return reduced("hinge_embedding_loss", losses, reduction)
