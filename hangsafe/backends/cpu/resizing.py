"""Nearest and bilinear resizing, one axis at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from hangsafe.array import Array
from hangsafe.backends.cpu import taps
from hangsafe.backends.cpu.array import adopt_image, quiet, read_image
from hangsafe.backends.interface import Backend, Resize
from hangsafe.layout import Shape


def _links(mode: Resize, scale: float, inputs: int, outputs: int) -> Iterator[taps.Link]:
    last = inputs - 1
    for output in range(outputs):
        if mode == "nearest":
            # In float32, so that a position on the edge of a pixel falls on the same side as in PyTorch.
            yield output, min(int(np.float32(output) * np.float32(scale)), last), 1.0
            continue
        if mode == "bilinear_aligned":
            position = output * last / max(outputs - 1, 1)
        else:
            position = max((output + 0.5) * scale - 0.5, 0.0)
        before = min(int(position), last)
        share = min(position - before, 1.0)
        yield output, before, 1 - share
        yield output, min(before + 1, last), share


@lru_cache(maxsize=256)
def _taps(mode: Resize, scale: float, inputs: int, outputs: int, transpose: bool = False) -> list[taps.Tap]:
    return taps.group(_links(mode, scale, inputs, outputs), transpose)


@quiet
def resize(backend: Backend, x: Array, mode: Resize, scales: tuple[float, float], shape: Shape) -> Array:
    images = read_image(x)
    for side in (1, 0):
        size = shape[side + 2]
        images = taps.apply(images, side + 1, size, _taps(mode, scales[side], x.shape[side + 2], size))
    return adopt_image(backend, images, x.dtype)


@quiet
def resize_backward(backend: Backend, grad: Array, mode: Resize, scales: tuple[float, float], shape: Shape) -> Array:
    images = read_image(grad)
    for side, size in enumerate(shape[2:]):
        gradient = _taps(mode, scales[side], size, grad.shape[side + 2], transpose=True)
        images = taps.apply(images, side + 1, size, gradient)
    return adopt_image(backend, images, grad.dtype)
