"""Resizing, one axis at a time."""

from __future__ import annotations

from functools import lru_cache

from hangsafe._device.array import Array
from hangsafe._device.cpu import taps
from hangsafe._device.cpu.array import adopt_image, quiet, read_image
from hangsafe._device.interface import Backend, Resize
from hangsafe._device.layout import Shape
from hangsafe._device.windows import resize_links


@lru_cache(maxsize=256)
def _taps(mode: Resize, scale: float, inputs: int, outputs: int, transpose: bool = False) -> list[taps.Tap]:
    return taps.group(resize_links(mode, scale, inputs, outputs), transpose)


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
