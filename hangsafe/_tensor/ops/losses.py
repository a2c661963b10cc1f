"""Losses over classes, computed in float32 or wider."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hangsafe._base.checks import option
from hangsafe._device import compute, dtypes
from hangsafe._device.array import Array
from hangsafe._tensor import autocasting
from hangsafe._tensor.graph import result, tracks
from hangsafe._tensor.ops import activations, arguments, arithmetic, convert, indexing, shapes
from hangsafe._tensor.ops.other_losses import REDUCTIONS, reduced
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


def _class_weights(op: str, input: Tensor, target: Tensor, weight: Tensor | None, reduction: str) -> Tensor | None:
    """Checks what the losses over classes share."""
    x = arguments.floating(op, input._array)
    arguments.same_device(op, x, target._array, None if weight is None else weight._array)
    option(op, "reduction", reduction, REDUCTIONS)
    if not x.shape or not x.shape[:2][-1]:
        raise ValueError(f"{op}: got input of shape {x.shape}, expected (N, C, ...) or (C,), with at least one class")
    if weight is None:
        return None
    classes = x.shape[:2][-1]
    if weight.shape != (classes,):
        raise ValueError(f"{op}: got a weight of shape {weight.shape}, expected {(classes,)}, one for each class")
    return convert.cast(convert.detach(weight), dtypes.working(x.dtype))


def _classes(op: str, input: Tensor, target: Tensor) -> Tensor:
    expected = input.shape[:1] + input.shape[2:] if len(input.shape) > 1 else ()
    if target.shape != expected:
        raise ValueError(f"{op}: got a target of shape {target.shape}, expected {expected} for input of {input.shape}")
    if target.dtype.is_floating_point or target.dtype is dtypes.bool_:
        raise TypeError(f"{op}: got a target of {target.dtype}, expected class numbers. Convert it with .long().")
    return convert.cast(target, dtypes.int64)


@export("F")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`target` holds class numbers, or probabilities in the shape of `input`."""
    weight = _class_weights("cross_entropy", input, target, weight, reduction)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: got label_smoothing={label_smoothing}, expected 0 to 1")
    x = input._array
    if target.shape == x.shape and target.dtype.is_floating_point:
        loss = reduced("cross_entropy", _soft_cross_entropy(input, target, weight, label_smoothing), reduction)
        return convert.cast(loss, autocasting.raised(x))
    target = _classes("cross_entropy", input, target)
    logits, classes, shape = x, target._array, x.shape
    if len(shape) == 1:
        logits, classes = compute.reshape(x, (1, *shape)), compute.reshape(classes, (1,))
    weights = None if weight is None else weight._array
    ignored = arguments.integer("cross_entropy", "ignore_index", ignore_index)
    how: Any = reduction
    out, state = x.backend.cross_entropy(logits, classes, weights, ignored, float(label_smoothing), how, tracks(input))
    out_shape = out.shape

    def rule(grad: Array, needs: Sequence[bool], state: Any, *read_again: Array | None) -> tuple[Array, None]:
        grad = grad.backend.cross_entropy_backward(compute.reshape(grad, out_shape), state)
        return compute.reshape(grad, shape), None

    out = compute.reshape(out, ()) if len(shape) == 1 else out
    loss = result("cross_entropy", out, (input, target), rule, (state, logits, classes, weights))
    return convert.cast(loss, autocasting.raised(x))


def _soft_cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None, smoothing: float) -> Tensor:
    axis = min(1, len(input.shape) - 1)
    logs = activations.log_softmax(input, axis, dtypes.working(input.dtype))
    if smoothing:
        target = target * (1 - smoothing) + smoothing / input.shape[axis]
    if weight is not None:
        target = target * shapes.reshaped(weight, weight.shape + (1,) * len(input.shape[2:]))
    return -(logs * target).sum(axis)


@export("F")
def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    weight = _class_weights("nll_loss", input, target, weight, reduction)
    target = _classes("nll_loss", input, target)
    axis, wide = min(1, len(input.shape) - 1), dtypes.working(input.dtype)
    counted = target != ignore_index
    classes = indexing.no_wrapping(arithmetic.where(counted, target, 0), input.shape[axis])
    try:
        picked = shapes.squeeze(indexing.gather(input, axis, shapes.unsqueeze(classes, axis)), axis)
    except IndexError:
        raise IndexError(f"nll_loss: got a class out of range, expected 0 to {input.shape[axis] - 1}") from None
    shares = convert.cast(counted, wide) if weight is None else weight[classes] * counted
    losses = arithmetic.where(counted, -convert.cast(picked, wide), 0) * shares
    loss = losses.sum() / shares.sum() if reduction == "mean" else reduced("nll_loss", losses, reduction)
    return convert.cast(loss, autocasting.raised(input._array))


@export("F")
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    x = tensor._array
    if x.dtype.is_floating_point or x.dtype is dtypes.bool_:
        raise TypeError(f"one_hot: got a tensor of {x.dtype}, expected class numbers. Convert it with .long().")
    if num_classes == -1 and tensor.numel():
        num_classes = int(x.backend.to_host(x, "one_hot without num_classes").max()) + 1
    if arguments.integer("one_hot", "num_classes", num_classes) < 1:
        raise ValueError(f"one_hot: got num_classes={num_classes}, expected at least 1")
    every = Tensor(x.backend.count_up(num_classes))
    try:
        classes = every[
            indexing.no_wrapping(convert.cast(tensor, dtypes.int64), num_classes)
        ]  # only to check the range
    except IndexError:
        raise IndexError(f"one_hot: got a class out of range, expected 0 to {num_classes - 1}") from None
    return convert.cast(shapes.unsqueeze(classes, -1) == every, dtypes.int64)
