"""Finding positions, and reading and adding at them."""

from __future__ import annotations

import numpy as np

from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.cpu.array import Values, adopt, quiet, read, read_working
from hangsafe._device.interface import Backend


def _read_index(index: Array, axis: int, size: int) -> Values:
    """The checked index, with its broadcast axes other than `axis` cut down to one element."""
    values = read(index)
    repeated = [stride == 0 and other != axis for other, stride in enumerate(values.strides)]
    if values.size:
        values = values[tuple(slice(1 if cut else None) for cut in repeated)]
        for extreme in (values.min(), values.max()):
            if not -size <= extreme < size:
                raise IndexError(f"index {extreme} is out of range for a dimension of size {size}")
    return values


@quiet
def gather(backend: Backend, x: Array, axis: int, index: Array) -> Array:
    positions = _read_index(index, axis, x.shape[axis])
    values = read(x)
    if positions.size == 0:
        result = np.empty(index.shape, values.dtype)
    elif positions.size == positions.shape[axis]:  # whole slices, as when a batch is picked from a data set
        result = values[(slice(None),) * axis + (positions.ravel(),)]
    else:
        result = np.take_along_axis(values, positions, axis)
    return adopt(backend, np.ascontiguousarray(result), x.dtype)


@quiet
def scatter_add(backend: Backend, values: Array, axis: int, index: Array, size: int) -> Array:
    places = list(np.indices(values.shape, sparse=True))
    places[axis] = _read_index(index, axis, size)
    terms = read_working(values)
    result = np.zeros((*values.shape[:axis], size, *values.shape[axis + 1 :]), terms.dtype)
    np.add.at(result, tuple(places), terms)
    return adopt(backend, result, values.dtype)


def last_mentions(backend: Backend, places: Array, size: int) -> Array:
    result = np.full(size, -1)
    np.maximum.at(result, read(places), np.arange(places.shape[0]))
    return adopt(backend, result, dtypes.int64)


def count_up(backend: Backend, length: int) -> Array:
    return adopt(backend, np.arange(length), dtypes.int64)


def argsort(backend: Backend, x: Array, descending: bool, count: int) -> Array:
    values = read(x)
    if descending:  # reversed twice, so that equals keep their order
        order = x.shape[-1] - 1 - np.argsort(values[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(values, kind="stable")
    return adopt(backend, order[..., :count].copy(), dtypes.int64)
