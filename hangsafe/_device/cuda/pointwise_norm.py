"""Batch norm's passes over images of which some are 1 x 1 convolutions that were put off."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.elementwise import as_image
from hangsafe._device.cuda.kernel import Kernel, blocks_for, kernel
from hangsafe._device.cuda.pointwise_conv import BLOCK_FILTERS, factors_of
from hangsafe._device.cuda.stream import Queue

_STORED, _ABSENT = 0, -1  # depths, as in pointwise.cuh
_PIXELS, _MOST_STAGES = 32, 6
_MASK_BYTES = BLOCK_FILTERS // 8


class Pass(NamedTuple):
    """One kernel's launch, with the arguments that come before and after those of its own."""

    kernel: Kernel
    grid: tuple[int, int]
    images: list[CudaArray | None]
    sizes: tuple[int, int]
    learns: bool  # it also leaves shares of the gradient of the first image's filter

    def __call__(self, queue: Queue, op: str, *arguments: Any) -> None:
        self.kernel(queue, op, self.grid, *self.images, *arguments, *self.sizes)


def plan(queue: Queue, name: str, images: Sequence[CudaArray | None], *flags: bool) -> Pass | None:
    """`name` is a kernel of norm.cu's. None if all of the images are to be read from memory, as that one does."""
    if not any(x and factors_of(x) for x in images):
        return None
    # Storing one image can store a convolution that it reads, so the others are settled first.
    images = [x and (x if factors_of(x) else as_image(queue, x)) for x in images]
    pairs = [(x and factors_of(x)) or (x, None) for x in images]
    if not any(weight for _, weight in pairs):
        return None
    depths = [_ABSENT if x is None else weight.shape[1] if weight else _STORED for x, weight in pairs]
    like, gpu = next(x for x in images if x), queue.gpu
    channels, pixels = like.shape[1], math.prod(like.shape) // like.shape[1]
    widths = [depth + 8 if depth else BLOCK_FILTERS + 32 for depth in depths if depth != _ABSENT]
    stage = _PIXELS * (sum(widths) * like.dtype.itemsize + _MASK_BYTES)
    learns = name == "norm_input_gradient" and depths[0] > 0
    stages = min((gpu.shared_bytes - 1024) // stage, _MOST_STAGES)
    template = like.dtype, _PIXELS, stages, *depths, *flags
    launch = kernel("pointwise_norm.cu", f"pointwise_{name}", *template, shared_bytes=stages * stage)
    columns = channels // BLOCK_FILTERS
    rows = min(max(gpu.multiprocessors // columns, 1), blocks_for(pixels, _PIXELS))
    return Pass(launch, (columns, rows), [each for pair in pairs for each in pair], (pixels, channels), learns)
