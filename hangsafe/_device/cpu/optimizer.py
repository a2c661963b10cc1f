"""Optimizer steps, and the passes over all gradients that come before one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.cpu.array import Values, adopt, quiet, read, read_working, store, write
from hangsafe._device.interface import Backend, Update


@quiet
def optimize(
    backend: Backend, rule: Literal["sgd", "adam"], updates: Sequence[Update], options: Array, skip: Array | None
) -> None:
    if skip is not None and read(skip) != 0:
        return
    groups = read(options).reshape(-1, 8).tolist()
    for update in updates:
        group = groups[update.group]
        parameter = read_working(update.parameter)
        gradient = read(update.gradient).astype(parameter.dtype, copy=False)
        if group[2]:  # maximize
            gradient = -gradient
        state = [write(array) for array in update.state]
        step = write(update.step)
        step += 1
        advance = _sgd if rule == "sgd" else _adam
        store(update.parameter, advance(parameter, gradient, state, float(step), group))


def _sgd(parameter: Values, gradient: Values, state: list[Values], step: float, group: list[float]) -> Values:
    lr, weight_decay, _, momentum, dampening, nesterov = group[:6]
    if weight_decay:
        gradient = gradient + weight_decay * parameter
    if state and momentum:
        (velocity,) = state
        if step == 1:
            velocity[...] = gradient
        else:
            velocity *= momentum
            velocity += (1 - dampening) * gradient if dampening else gradient
        gradient = gradient + momentum * velocity if nesterov else velocity
    return parameter - lr * gradient


def _adam(parameter: Values, gradient: Values, state: list[Values], step: float, group: list[float]) -> Values:
    lr, weight_decay, _, beta1, beta2, eps, decoupled = group[:7]
    if weight_decay and decoupled:
        parameter = parameter * (1 - lr * weight_decay)
    elif weight_decay:
        gradient = gradient + weight_decay * parameter
    mean, mean_square = state
    mean += (1 - beta1) * (gradient - mean)
    mean_square *= beta2
    mean_square += (1 - beta2) * gradient * gradient
    spread = np.sqrt(mean_square) / math.sqrt(1 - beta2**step) + eps
    return parameter - lr / (1 - beta1**step) * (mean / spread)


@quiet
def total_norm(backend: Backend, arrays: Sequence[Array], order: float) -> Array:
    magnitudes = (np.abs(read(array), dtype=np.float64) for array in arrays)
    if math.isinf(order):
        norm = np.max([values.max(initial=0) for values in magnitudes], initial=0)
    else:
        norm = np.sum([np.sum(values**order) for values in magnitudes]) ** (1 / order)
    return adopt(backend, norm, dtypes.float32)


@quiet
def scale_all(backend: Backend, arrays: Sequence[Array], factor: Array, overflow: Array | None) -> None:
    scale = float(read(factor))
    for array in arrays:
        store(array, read_working(array) * scale)
    if overflow is not None and not all(np.isfinite(read(array)).all() for array in arrays):
        write(overflow).fill(1)
