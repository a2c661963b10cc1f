"""First layers: a convolution over a few channels, rewritten as one over a pixel's neighbours.

cuDNN runs three channels at a fraction of its speed. With the window's columns and some of its rows moved into the
channels, the same sums become an ordinary convolution with a filter one column wide.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from hangsafe._device.cuda import elementwise
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.kernel import blocks_for, kernel
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Convolution, Pair
from hangsafe._device.layout import Shape, channels_last

UNFOLDED = Convolution((1, 1), (0, 0), (1, 1), 1)
_MOST_CHANNELS, _DEEPEST = 4, 64


class Unfolding(NamedTuple):
    weight: Shape
    conv: Convolution
    rows: int  # of the window, in each unfolded pixel
    run: int  # elements in a row of the window

    @property
    def filter_shape(self) -> Shape:
        depth = max(16, 1 << (self.rows * self.run - 1).bit_length())
        return self.weight[0], depth, blocks_for(self.weight[2], self.rows), 1

    def image(self, queue: Queue, x: CudaArray, output: Shape) -> CudaArray:
        """A step keeps the latest until it is asked for again, as it is for the weight's gradient."""
        deferring, (_, depth, taps, _) = queue.backend.deferring(), self.filter_shape
        key = self, x.storage, x.storage.version, x.pointer, x.shape
        kept = deferring.unfolded if deferring and not x.storage.exported else {}
        if key in kept:
            return kept.pop(key)
        kept.clear()
        kept[key] = self._unfold(queue, x, (x.shape[0], depth, output[2] + taps - 1, output[3]), self.conv.padding)
        return kept[key]

    def filter(self, queue: Queue, weight: CudaArray) -> CudaArray:
        return self._unfold(queue, weight, self.filter_shape, (0, 0))

    def _unfold(self, queue: Queue, x: CudaArray, shape: Shape, padding: Pair) -> CudaArray:
        out, channels, stride = elementwise.new_image(queue, shape, x.dtype), x.shape[1], self.conv.stride
        sizes = x.shape[2], x.shape[3] * channels, *shape[2:]
        steps = stride[0], stride[1] * channels, padding[0], padding[1] * channels
        launch = kernel("unfold.cu", "unfold", x.dtype, self.rows, self.run, shape[1], threads=128)
        launch(queue, "conv2d", (shape[0] * shape[2], 1), x, out, struct.pack("8i", *sizes, *steps))
        return out

    def fold_filter(self, queue: Queue, gradient: CudaArray, dtype: DType) -> CudaArray:
        """The weight's gradient, from the unfolded filter's."""
        filters, depth, taps, _ = gradient.shape
        used = gradient.view((filters, taps, self.rows * self.run), (taps * depth, depth, 1))
        packed = elementwise.copy(queue, used, queue.empty(used.shape, dtype))
        strides = channels_last(self.weight)
        return elementwise.arranged(queue, packed.view(self.weight, (packed.strides[0], *strides[1:])), strides)


def plan_for(weight: Shape, conv: Convolution, dtype: DType) -> Unfolding | None:
    _, channels, height, width = weight
    if channels > _MOST_CHANNELS or dtype.itemsize != 2 or conv.groups != 1 or conv.dilation != (1, 1):
        return None
    # All of the window if it fits. Otherwise as many rows as one stride passes, so that the rest has a stride of 1.
    run = width * channels
    rows = height if height * run <= _DEEPEST else conv.stride[0]
    return Unfolding(weight, conv, rows, run) if rows * run <= _DEEPEST else None
