"""Sparse linear maps along one axis. Pools and resizes are one of these down the image and another across it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hangsafe._device.cpu.array import Values
from hangsafe._device.windows import Link


class Tap(NamedTuple):
    """Links with distinct outputs, so that one NumPy call can apply them all."""

    outputs: slice | Values
    inputs: slice | Values
    weights: Values


def _as_index(positions: Sequence[int]) -> slice | Values:
    """A slice where one will do, since that needs no copy."""
    step = positions[1] - positions[0] if len(positions) > 1 else 1
    if step > 0 and list(positions) == list(range(positions[0], positions[-1] + 1, step)):
        return slice(positions[0], positions[-1] + 1, step)
    return np.array(positions)


def group(links: Iterable[Link], transpose: bool = False) -> list[Tap]:
    """The n-th tap holds the n-th link of each output. `transpose` gives the map's gradient."""
    if transpose:
        links = sorted((source, target, weight) for target, source, weight in links)
    seen: dict[int, int] = defaultdict(int)
    rounds: dict[int, list[Link]] = defaultdict(list)
    for link in links:
        rounds[seen[link[0]]].append(link)
        seen[link[0]] += 1
    columns = (zip(*members, strict=True) for members in rounds.values())
    return [Tap(_as_index(outputs), _as_index(inputs), np.array(weights)) for outputs, inputs, weights in columns]


def along(axis: int, index: slice | Values) -> tuple[slice | Values, ...]:
    return (*[slice(None)] * axis, index)


def per_position(values: Values, axis: int) -> Values:
    """Shapes a vector to broadcast along `axis` of NHWC images."""
    return values.reshape(-1, *[1] * (3 - axis))


def apply(images: Values, axis: int, size: int, taps: list[Tap]) -> Values:
    """Maps `axis` of NHWC images to `size` positions."""
    result = np.zeros((*images.shape[:axis], size, *images.shape[axis + 1 :]), images.dtype)
    for outputs, inputs, weights in taps:
        result[along(axis, outputs)] += images[along(axis, inputs)] * per_position(weights.astype(images.dtype), axis)
    return result
