"""Batch normalisation. Its statistics are launched here, and the rest is deferred so that it can fuse."""

from __future__ import annotations

import math
from collections.abc import Callable

from hangsafe._device.array import Array
from hangsafe._device.interface import Running
from hangsafe._tensor import fusion
from hangsafe._tensor.norm_gradients import Combine
from hangsafe._tensor.ops import arguments, shapes
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

# From x, weight, bias, the running statistics and eps: the whole batch's statistics, and how to share the backward.
Sharing = Callable[[Array, Array | None, Array | None, Running | None, float], tuple[Array, Combine]]


@export("F")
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
    return normalize_batch(input, running_mean, running_var, weight, bias, training, momentum, eps)


def normalize_batch(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    batches: Tensor | None = None,
    sharing: Sharing | None = None,
) -> Tensor:
    """In training, `batches` is counted up; with no `momentum`, the running statistics are plain averages over it.

    With `sharing`, `x` is only a part of the batch.
    """
    array = arguments.floating("batch_norm", x._array)
    shape = array.shape
    if len(shape) < 2:
        raise ValueError(f"batch_norm: got input of shape {shape}, expected (N, C, ...)")
    count = shape[0] * math.prod(shape[2:])
    if training and count == 1 and sharing is None:
        raise ValueError(f"batch_norm: got input of shape {shape}, expected more than 1 value per channel in training")
    if len(shape) != 4:
        images = shapes.reshaped(x, (*shape[:2], math.prod(shape[2:]), 1))
        out = normalize_batch(
            images, running_mean, running_var, weight, bias, training, momentum, eps, batches, sharing
        )
        return shapes.reshaped(out, shape)

    mean, var = per_channel("running_mean", running_mean, array), per_channel("running_var", running_var, array)
    running = None
    if mean is not None and var is not None:
        if training and momentum is None and batches is None:
            raise ValueError("batch_norm: got momentum=None, expected a number")
        running = Running(mean, var, None if batches is None else batches._array, momentum)
    elif not training or mean is not None or var is not None:
        raise ValueError("batch_norm: expected both running_mean and running_var; only in training may both be None")
    scale, shift = per_channel("weight", weight, array), per_channel("bias", bias, array)
    if sharing is not None:
        statistics, combine = sharing(array, scale, shift, running, eps)
        return fusion.normalize_shared(array, statistics, (x, weight, bias), combine)
    statistics = array.backend.batch_norm_statistics(array, scale, shift, running, training, eps)
    return fusion.normalize(array, statistics, (x, weight, bias), count if training else None)


def per_channel(name: str, tensor: Tensor | None, x: Array) -> Array | None:
    if tensor is None:
        return None
    array = tensor._array
    if array.shape != x.shape[1:2] or array.backend is not x.backend or not array.dtype.is_floating_point:
        arguments.same_device("batch_norm", x, arguments.floating("batch_norm", array, name))
        raise ValueError(
            f"batch_norm: got input of shape {x.shape} with {x.shape[1]} channels, expected as many as {name}, which "
            f"has shape {array.shape}"
        )
    tensor._guard()
    return array
