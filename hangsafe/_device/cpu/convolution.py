"""Convolutions as matrix products: the windows of a few images at a time are copied into rows for BLAS."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.cpu.array import Values, adopt_image, convert, quiet, read, read_image
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Backend, Convolution, Pair
from hangsafe._device.layout import Shape

CHUNK_ELEMENTS = 1 << 19  # the rows in hand at once; a chunk is never less than one line of output


def _read_weight(weight: Array, dtype: DType) -> Values:
    """Contiguous (out, height, width, in), rounded to `dtype`."""
    values = read(weight) if weight.dtype is dtype else convert(read(weight), dtype)
    return np.ascontiguousarray(values.transpose(0, 2, 3, 1), dtypes.working(dtype).host)


def _pad(images: Values, padding: Pair) -> Values:
    if padding == (0, 0):
        return images
    count, height, width, channels = images.shape
    top, left = padding
    padded = np.zeros((count, height + 2 * top, width + 2 * left, channels), images.dtype)
    padded[:, top : top + height, left : left + width] = images
    return padded


def _windows(padded: Values, kernel: Shape, size: Shape, conv: Convolution) -> Values:
    """A view with the axes (group, image, output row, output column, kernel row, kernel column, channel)."""
    image, row, column, channel = padded.strides
    channels = padded.shape[3] // conv.groups
    positions = (row * conv.stride[0], column * conv.stride[1])
    taps = (row * conv.dilation[0], column * conv.dilation[1])
    shape = (conv.groups, len(padded), *size, *kernel, channels)
    return as_strided(padded, shape, (channel * channels, image, *positions, *taps, channel))


def _chunks(windows: Values) -> Iterator[tuple[slice, slice]]:
    """Ranges of images and of output rows."""
    count, height = windows.shape[1:3]
    lines = max(CHUNK_ELEMENTS * count * height // windows.size, 1)
    images = max(lines // height, 1)
    for image in range(0, count, images):
        for row in range(0, height, lines):
            yield slice(image, image + images), slice(row, row + lines)


def _rows(windows: Values) -> Values:
    """(group, position, element of the window)."""
    groups, count, height, width = windows.shape[:4]
    return np.ascontiguousarray(windows).reshape(groups, count * height * width, -1)


def _by_group(images: Values, groups: int) -> Values:
    """A (group, position, channel) view of contiguous images."""
    return images.reshape(-1, groups, images.shape[3] // groups).transpose(1, 0, 2)


def _is_depthwise(weight_shape: Shape, conv: Convolution) -> bool:
    """One channel per group leaves BLAS nothing to do, so these are plain sums of products."""
    return conv.groups > 1 and weight_shape[0] == conv.groups and weight_shape[3] == 1


def _convolve(images: Values, weight: Values, conv: Convolution, size: Shape) -> Values:
    result = np.zeros((len(images), *size, len(weight)), images.dtype)
    if result.size == 0 or weight.size == 0:
        return result
    windows = _windows(_pad(images, conv.padding), weight.shape[1:3], size, conv)
    if _is_depthwise(weight.shape, conv):
        taps = np.ascontiguousarray(weight[..., 0].transpose(1, 2, 0))
        return np.einsum("cnhwij,ijc->nhwc", windows[..., 0], taps, out=result)
    matrices = weight.reshape(conv.groups, len(weight) // conv.groups, -1).transpose(0, 2, 1)
    for batch, lines in _chunks(windows):
        np.matmul(_rows(windows[:, batch, lines]), matrices, out=_by_group(result[batch, lines], conv.groups))
    return result


@quiet
def conv2d(backend: Backend, x: Array, weight: Array, conv: Convolution, shape: Shape) -> Array:
    return adopt_image(backend, _convolve(read_image(x), _read_weight(weight, x.dtype), conv, shape[2:]), x.dtype)


@quiet
def conv2d_input_gradient(backend: Backend, grad: Array, weight: Array, conv: Convolution, shape: Shape) -> Array:
    grads, filters = read_image(grad), _read_weight(weight, grad.dtype)
    top, left = (conv.dilation[axis] * (weight.shape[2 + axis] - 1) - conv.padding[axis] for axis in (0, 1))
    if conv.stride == (1, 1) and top >= 0 and left >= 0 and filters.size:
        # Gathering windows is faster than adding into them.
        result = _convolve(grads, _reverse(filters, conv.groups), conv._replace(padding=(top, left)), shape[2:])
    else:
        result = _spread(grads, filters, conv, shape)
    return adopt_image(backend, result, grad.dtype)


def _reverse(weight: Values, groups: int) -> Values:
    """The weight that maps outputs back to inputs."""
    outputs, height, width, inputs = weight.shape
    flipped = weight.reshape(groups, outputs // groups, height, width, inputs)[:, :, ::-1, ::-1]
    return np.ascontiguousarray(flipped.swapaxes(1, 4)).reshape(groups * inputs, height, width, outputs // groups)


def _spread(grads: Values, weight: Values, conv: Convolution, shape: Shape) -> Values:
    """Adds each output's gradient, through the weight, into the window that it came from."""
    count, channels, height, width = shape
    top, left = conv.padding
    padded = np.zeros((count, height + 2 * top, width + 2 * left, channels), grads.dtype)
    if grads.size and weight.size:
        kernel = weight.shape[1:3]
        windows = _windows(padded, kernel, grads.shape[1:3], conv)
        matrices = weight.reshape(conv.groups, len(weight) // conv.groups, *weight.shape[1:])
        for batch, lines in _chunks(windows):
            for row, column in np.ndindex(kernel):  # one tap at a time, since windows overlap
                target = windows[:, batch, lines, :, row, column]
                if _is_depthwise(weight.shape, conv):
                    target = target[..., 0].transpose(1, 2, 3, 0)
                    target += grads[batch, lines] * weight[:, row, column, 0].copy()
                else:
                    terms = _by_group(grads[batch, lines], conv.groups) @ matrices[:, :, row, column]
                    target += terms.reshape(target.shape)
    return padded[:, top : top + height, left : left + width].copy()


@quiet
def conv2d_weight_gradient(
    backend: Backend, grad: Array, x: Array, conv: Convolution, shape: Shape, dtype: DType
) -> Array:
    grads, images = read_image(grad), read_image(x)
    outputs, inputs, height, width = shape
    result = np.zeros((outputs, height, width, inputs), grads.dtype)
    if grads.size and result.size:
        windows = _windows(_pad(images, conv.padding), (height, width), grads.shape[1:3], conv)
        matrices = result.reshape(conv.groups, outputs // conv.groups, -1)
        for batch, lines in _chunks(windows):
            if _is_depthwise(result.shape, conv):
                taps = np.einsum("cnhwij,nhwc->ijc", windows[:, batch, lines, ..., 0], grads[batch, lines], order="C")
                result[..., 0] += taps.transpose(2, 0, 1)
            else:
                terms = _by_group(grads[batch, lines], conv.groups).transpose(0, 2, 1)
                matrices += terms @ _rows(windows[:, batch, lines])
    return adopt_image(backend, result, dtype)
