"""Cross-entropy."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.cpu.array import Values, adopt, quiet, read, read_working, zero_unless
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Backend, LossReduction


class _Saved(NamedTuple):
    """Classes are the last axis. The loss is minus the log-probabilities, weighted by `on_target` and `on_all`."""

    log_probabilities: Values
    target: Values
    counted: Values
    on_target: Values  # per sample
    on_all: Values  # per class
    divisor: float
    dtype: DType


@quiet
def cross_entropy(
    backend: Backend,
    logits: Array,
    target: Array,
    weight: Array | None,
    ignore_index: int,
    smoothing: float,
    how: LossReduction,
    need_gradient: bool,
) -> tuple[Array, Any]:
    scores = np.moveaxis(read_working(logits), 1, -1)
    classes = scores.shape[-1]
    labels = read(target)[..., None]
    counted = labels != ignore_index
    wrong = labels[counted & ((labels < 0) | (labels >= classes))]
    if wrong.size:
        raise IndexError(f"cross_entropy got class {wrong[0]}, expected 0 to {classes - 1} or {ignore_index} to ignore")
    labels = labels * counted

    log_probabilities = scores - scores.max(-1, keepdims=True)
    log_probabilities -= np.log(np.exp(log_probabilities).sum(-1, keepdims=True))
    weights = np.ones(classes, scores.dtype) if weight is None else read(weight)
    on_target, on_all = (1 - smoothing) * weights[labels], smoothing / classes * weights
    losses = -on_target * np.take_along_axis(log_probabilities, labels, -1)
    if smoothing:
        losses -= (log_probabilities * on_all).sum(-1, keepdims=True)
    losses = zero_unless(counted, losses)

    divisor = float(weights[labels[counted]].sum(dtype=np.float64)) if how == "mean" else 1.0
    loss = losses[..., 0].copy() if how == "none" else losses.sum(dtype=np.float64) / divisor
    saved = _Saved(log_probabilities, labels, counted, on_target, on_all, divisor, logits.dtype)
    return adopt(backend, loss, dtypes.working(logits.dtype)), saved


@quiet
def cross_entropy_backward(backend: Backend, grad: Array, saved: Any) -> Array:
    result = np.exp(saved.log_probabilities)
    result *= saved.on_target + saved.on_all.sum()
    result -= saved.on_all
    np.put_along_axis(result, saved.target, np.take_along_axis(result, saved.target, -1) - saved.on_target, -1)
    result *= read_working(grad)[..., None] / saved.divisor
    return adopt(backend, np.moveaxis(zero_unless(saved.counted, result), -1, 1), saved.dtype)
