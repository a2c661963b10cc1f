"""Padding, and cutting images into patches."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hangsafe._base.checks import option
from hangsafe._device import compute, layout
from hangsafe._device.array import Array
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import arguments, creation, indexing
from hangsafe._tensor.ops.arguments import Dims
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


@export("F")
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` is (before, after) for the last dimension, then for the one before it, and so on. Negative ones crop."""
    x = input._array
    option("pad", "mode", mode, ("constant", "reflect", "replicate", "circular"))
    amounts = arguments.integers("pad", "pad", pad)
    if len(amounts) % 2 or len(amounts) > 2 * len(x.shape):
        raise ValueError(f"pad: got pad={amounts}, expected two numbers for each of up to {len(x.shape)} dimensions")
    margins = list(zip(amounts[::2], amounts[1::2], strict=True))
    if mode != "constant":
        if value:
            raise ValueError(f"pad: got value={value} with mode={mode!r}, expected it only with 'constant'")
        for back, margin in enumerate(margins, 1):
            input = _extended(input, -back, *margin, mode)
        return input
    out = _padded(x, margins, creation.fill_value("pad", value or 0, x.dtype))
    undo = [(-before, -after) for before, after in margins]
    return result("pad", out, (input,), lambda grad, needs: (_padded(grad, undo, 0),))


def _padded(x: Array, margins: Sequence[tuple[int, int]], value: float) -> Array:
    shape, order = list(x.shape), layout.axis_order(layout.dense_like(x.shape, x.strides))
    axes = range(len(shape) - 1, -1, -1)
    for axis, (before, after) in zip(axes, margins, strict=False):
        kept = shape[axis] + min(before, 0) + min(after, 0)
        if kept < 0:
            raise ValueError(f"pad: got ({before}, {after}), expected to crop at most the {shape[axis]} elements")
        x = compute.narrow(x, axis, max(-before, 0), kept)
        shape[axis] += before + after
    inner = out = compute.full(x.backend, tuple(shape), value, x.dtype, layout.strides_in_order(tuple(shape), order))
    for axis, (before, _) in zip(axes, margins, strict=False):
        inner = compute.narrow(inner, axis, max(before, 0), x.shape[axis])
    compute.write(inner, x)
    return out


def _extended(input: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    size = input.shape[dim]
    start, kept = max(-before, 0), size + min(before, 0) + min(after, 0)
    most = {"reflect": size - 1, "circular": kept, "replicate": math.inf if size else -1}[mode]
    if max(before, after) > most or size + before + after < 1:
        raise ValueError(f"pad: got ({before}, {after}) with mode={mode!r}, which is too much for {size} elements")
    places = creation.arange(-before, size + after, device=input.device)
    if mode == "reflect":
        places = size - 1 - (size - 1 - places.abs()).abs()
    elif mode == "circular":
        places = (places - start) % kept + start
    return input.index_select(dim, places.clamp(0, size - 1))


def windows(input: Tensor, dim: int, size: int, stride: int, dilation: int) -> Tensor:
    """`Tensor.unfold` with gaps."""
    view = input.unfold(dim, dilation * (size - 1) + 1, stride)
    return view if dilation == 1 else view[..., ::dilation]


def _patches(op: str, input: Tensor, kernel_size: Dims, dilation: Dims, stride: Dims) -> Tensor:
    given = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    for how in zip(*[arguments.pair(op, name, value, 1) for name, value in given.items()], strict=True):
        input = windows(input, -2, *how)  # each call adds a dimension, so this is first the height, then the width
    return input.movedim((-2, -1), (-4, -3)).flatten(-5, -3).flatten(-2)


@export("F")
def unfold(input: Tensor, kernel_size: Dims, dilation: Dims = 1, padding: Dims = 0, stride: Dims = 1) -> Tensor:
    """Each patch of an image as a column: (N, C * height * width of a patch, patches)."""
    if input.ndim not in (3, 4):
        raise ValueError(f"unfold: got input of shape {input.shape}, expected (N, C, H, W) or (C, H, W)")
    top, left = arguments.pair("unfold", "padding", padding, 0)
    return _patches("unfold", pad(input, (left, left, top, top)), kernel_size, dilation, stride)


@export("F")
def fold(
    input: Tensor, output_size: Dims, kernel_size: Dims, dilation: Dims = 1, padding: Dims = 0, stride: Dims = 1
) -> Tensor:
    """Adds the columns that `unfold` makes back into an image."""
    area = math.prod(arguments.pair("fold", "kernel_size", kernel_size, 1))
    if input.ndim not in (2, 3) or input.shape[-2] % area:
        raise ValueError(f"fold: got input of shape {input.shape}, expected (N, C * {area}, patches)")
    top, left = arguments.pair("fold", "padding", padding, 0)
    height, width = arguments.pair("fold", "output_size", output_size, 1)
    shape = (*input.shape[:-2], input.shape[-2] // area, height + 2 * top, width + 2 * left)
    numbers = creation.arange(math.prod(shape), device=input.device).reshape(shape)
    places = _patches("fold", numbers, kernel_size, dilation, stride)
    if places.shape != input.shape:
        raise ValueError(f"fold: got input of shape {input.shape}, expected {places.shape}")
    return pad(indexing.summed_at(places, input, shape), (-left, -left, -top, -top))
