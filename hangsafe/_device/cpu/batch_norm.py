"""Batch normalisation, with an optional add and ReLU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.cpu.array import Values, adopt, adopt_image, quiet, read, read_image, store, zero_unless
from hangsafe._device.interface import Backend, NormGradients, Running, Skip


def _channel_sums(images: Values) -> Values:
    """In float64. Short columns are summed first in the images' own type, which is faster and loses little."""
    return images.sum(1).sum((0, 1), np.float64)


def _along_row(per_channel: Values, images: Values) -> Values:
    """Repeated for a whole row of pixels, so that NumPy's inner loop is long even with few channels."""
    row = np.empty(images.shape[2:], images.dtype)
    row[...] = per_channel
    return row


@quiet
def batch_norm_statistics(
    backend: Backend,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running: Running | None,
    training: bool,
    eps: float,
) -> Array:
    if training or running is None:
        images = read_image(x)
        count = math.prod(images.shape[:3])
        mean = _channel_sums(images) / max(count, 1)
        deviations = images - _along_row(mean, images)
        variance = _channel_sums(np.square(deviations, out=deviations)) / max(count, 1)
        if running is not None:
            _update(running, mean, variance, count)
    else:
        mean, variance = read(running.mean), read(running.var).astype(np.float64)
    statistics = np.empty((4, x.shape[1]))
    statistics[0] = mean
    statistics[1] = 1 / np.sqrt(variance + eps)
    statistics[2] = statistics[1] if weight is None else statistics[1] * read(weight)
    statistics[3] = 0 if bias is None else read(bias)
    return adopt(backend, statistics, dtypes.working(x.dtype))


def _update(running: Running, mean: Values, variance: Values, count: int) -> None:
    share = running.momentum
    if running.batches is not None:
        store(running.batches, read(running.batches) + 1)
        if share is None:
            share = 1 / int(read(running.batches))
    if count and share is not None:
        unbiased = variance * count / (count - 1)
        for average, value in ((running.mean, mean), (running.var, unbiased)):
            store(average, (1 - share) * read(average).astype(np.float64) + share * value)


def _normalize(x: Array, statistics: Array) -> Values:
    images = read_image(x)
    mean, _, scale, bias = read(statistics)
    result = images - _along_row(mean, images)
    result *= _along_row(scale, images)
    result += _along_row(bias, images)
    return result


@quiet
def batch_norm_apply(
    backend: Backend, x: Array, statistics: Array, skip: Skip | None, relu: bool, need_mask: bool
) -> tuple[Array, Array | None]:
    result = _normalize(x, statistics)
    if skip is not None:
        result += read_image(skip.values) if skip.statistics is None else _normalize(skip.values, skip.statistics)
    mask = None
    if relu:
        np.maximum(result, 0, out=result)
        if need_mask:
            mask = adopt_image(backend, result != 0, dtypes.bool_)  # a NaN passes its gradient, as in a plain ReLU
    return adopt_image(backend, result, x.dtype), mask


@quiet
def batch_norm_sums(
    backend: Backend, grads: Sequence[Array], x: Array, statistics: Array, mask: Array | None, need_output: bool
) -> NormGradients:
    grad = read_image(grads[0])
    for term in grads[1:]:
        grad = grad + read_image(term)
    if mask is not None:
        grad = zero_unless(read_image(mask), grad)
    if mask is not None or len(grads) > 1:
        output: Array = adopt_image(backend, grad, x.dtype)
    else:
        output = adopt_image(backend, grad.copy(), x.dtype) if need_output else grads[0]

    mean, inverse_std = read(statistics)[:2]
    products = read_image(x) - _along_row(mean, grad)
    products *= grad
    weight = adopt(backend, _channel_sums(products) * inverse_std, statistics.dtype)
    return NormGradients(output, None, weight, adopt(backend, _channel_sums(grad), statistics.dtype))


@quiet
def batch_norm_input_gradient(
    backend: Backend, sums: NormGradients, x: Array, statistics: Array, count: int | None
) -> Array:
    grad = read_image(sums.output)
    mean, inverse_std, scale, _ = read(statistics)
    if count is None:
        return adopt_image(backend, grad * _along_row(scale, grad), x.dtype)
    result = read_image(x) - _along_row(mean, grad)
    result *= _along_row(-inverse_std * read(sums.weight) / count, grad)
    result += grad
    result -= _along_row(read(sums.bias) / count, grad)
    result *= _along_row(scale, grad)
    return adopt_image(backend, result, x.dtype)
