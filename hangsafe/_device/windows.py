"""Which input positions feed each output of a pool or a resize, along one axis, and with what weight."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hangsafe._device.interface import Resize, Window

Link = tuple[int, int, float]  # output position, input position, weight


def pool_links(window: Window, side: int, inputs: int, outputs: int) -> Iterator[Link]:
    """Each window's members down (`side` 0) or across (1), weighted for an average."""
    for output in range(outputs):
        if window.kernel is None:
            span = range(output * inputs // outputs, -(-(output + 1) * inputs // outputs))
        else:
            start = output * window.stride[side] - window.padding[side]
            stop = min(start + window.kernel[side] * window.dilation[side], inputs + window.padding[side])
            span = range(start, stop, window.dilation[side])
        members = [position for position in span if 0 <= position < inputs]
        for position in members:
            yield output, position, 1 / len(span if window.count_include_pad else members)


def resize_links(mode: Resize, scale: float, inputs: int, outputs: int) -> Iterator[Link]:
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
