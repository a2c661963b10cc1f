"""Which input positions feed each output of a pool or a resize, along one axis, and with what weight."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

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


def cubic_near(distance: Any, slope: float = -0.75) -> Any:
    """The weight in Keys's cubic filter at a distance of up to 1. `slope` is the filter's at 1."""
    return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1


def cubic_far(distance: Any, slope: float = -0.75) -> Any:
    """The same from 1 to 2."""
    return slope * (((distance - 5) * distance + 8) * distance - 4)


def _weight(how: Resize, distance: float) -> float:
    if how.filter == "linear":
        return max(1 - distance, 0.0)
    slope = -0.5 if how.antialias else -0.75  # PyTorch follows Pillow with antialiasing, and OpenCV without
    return cubic_near(distance, slope) if distance < 1 else cubic_far(min(distance, 2), slope)


def resize_links(how: Resize, scale: float, inputs: int, outputs: int) -> Iterator[Link]:
    last, reach = inputs - 1, 1 if how.filter == "linear" else 2
    for output in range(outputs):
        if how.filter.startswith("nearest"):
            # In float32, so that a position on the edge of a pixel falls on the same side as in PyTorch.
            start = np.float32(output + 0.5 * (how.filter == "nearest-exact"))
            yield output, min(int(start * np.float32(scale)), last), 1.0
        elif how.antialias:
            centre, width = (output + 0.5) * scale, max(scale, 1)
            span = range(max(int(centre - reach * width + 0.5), 0), min(int(centre + reach * width + 0.5), inputs))
            weights = [_weight(how, abs(position + 0.5 - centre) / width) for position in span]
            total = sum(weights) or 1
            yield from ((output, position, weight / total) for position, weight in zip(span, weights, strict=True))
        else:
            centre = output * last / max(outputs - 1, 1) if how.aligned else (output + 0.5) * scale - 0.5
            for position in range(math.floor(centre) + 1 - reach, math.floor(centre) + 1 + reach):
                yield output, min(max(position, 0), last), _weight(how, abs(position - centre))
