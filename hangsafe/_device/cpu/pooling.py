"""Max and average pooling, one axis at a time."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.cpu import batch_norm, taps
from hangsafe._device.cpu.array import Values, adopt_image, quiet, read, read_image
from hangsafe._device.interface import Backend, NormGradients, Window
from hangsafe._device.layout import Shape
from hangsafe._device.windows import pool_links


@lru_cache(maxsize=256)
def _taps(window: Window, side: int, inputs: int, outputs: int, transpose: bool = False) -> list[taps.Tap]:
    return taps.group(pool_links(window, side, inputs, outputs), transpose)


def _max_along(images: Values, positions: Values, axis: int, size: int, window: Window) -> tuple[Values, Values]:
    """Each window's maximum, and the entry of `positions` there: the first of equals, the last of NaNs."""
    shape = (*images.shape[:axis], size, *images.shape[axis + 1 :])
    best = np.full(shape, -np.inf if images.dtype.kind == "f" else np.iinfo(images.dtype).min, images.dtype)
    where = np.zeros(shape, positions.dtype)
    for number, tap in enumerate(_taps(window, axis - 1, images.shape[axis], size)):
        outputs, inputs = taps.along(axis, tap.outputs), taps.along(axis, tap.inputs)
        candidates = images[inputs]
        if number == 0:
            best[outputs], where[outputs] = candidates, positions[inputs]
            continue
        better = (candidates > best[outputs]) | np.isnan(candidates)
        where[outputs] += (positions[inputs] - where[outputs]) * better
        best[outputs] = np.maximum(best[outputs], candidates)
    return best, where


@quiet
def max_pool2d(
    backend: Backend, x: Array, window: Window, shape: Shape, statistics: Array | None = None
) -> tuple[Array, Array]:
    """`where` counts pixels, row by row, within each image."""
    count, channels, height, width = x.shape
    images, pixels = read_image(x), np.arange(height * width, dtype=np.int32).reshape(1, height, width, 1)
    keys = images if statistics is None else images * np.sign(read(statistics)[2])
    best, where = _max_along(keys, pixels, 2, shape[3], window)
    best, where = _max_along(best, where, 1, shape[2], window)
    if statistics is not None:
        flat = images.reshape(count, height * width, channels), where.reshape(count, shape[2] * shape[3], channels)
        best = np.take_along_axis(*flat, axis=1).reshape(where.shape)
    return adopt_image(backend, best, x.dtype), adopt_image(backend, where, dtypes.int32)


@quiet
def max_pool2d_backward(backend: Backend, grad: Array, where: Array, window: Window, shape: Shape) -> Array:
    count, channels, height, width = shape
    grads = read_image(grad)
    places = read_image(where) + np.arange(count).reshape(count, 1, 1, 1) * height * width
    places *= channels
    places += np.arange(channels)
    result = np.zeros(math.prod(shape), grads.dtype)
    np.add.at(result, places.ravel(), grads.ravel())
    return adopt_image(backend, result.reshape(count, height, width, channels), grad.dtype)


def pooled_norm_input_gradient(
    backend: Backend, sums: NormGradients, where: Array, window: Window, x: Array, statistics: Array, count: int | None
) -> Array:
    spread = max_pool2d_backward(backend, sums.output, where, window, x.shape)
    return batch_norm.batch_norm_input_gradient(backend, sums._replace(output=spread), x, statistics, count)


@quiet
def avg_pool2d(backend: Backend, x: Array, window: Window, shape: Shape) -> Array:
    images = read_image(x)
    for side, size in enumerate(shape[2:]):
        images = taps.apply(images, side + 1, size, _taps(window, side, x.shape[side + 2], size))
    return adopt_image(backend, images, x.dtype)


@quiet
def avg_pool2d_backward(backend: Backend, grad: Array, window: Window, shape: Shape) -> Array:
    images = read_image(grad)
    for side in (1, 0):
        size = shape[side + 2]
        images = taps.apply(images, side + 1, size, _taps(window, side, size, grad.shape[side + 2], transpose=True))
    return adopt_image(backend, images, grad.dtype)
