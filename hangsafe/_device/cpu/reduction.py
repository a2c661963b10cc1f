"""Sums, extremes and their positions."""

from __future__ import annotations

import math

import numpy as np

from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.cpu.array import Values, adopt, quiet, read
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Backend, Reduction
from hangsafe._device.layout import Shape


@quiet
def reduce(backend: Backend, op: Reduction, x: Array, axes: Shape, dtype: DType, scale: float = 1.0) -> Array:
    values = read(x)
    if op == "sum":
        # NumPy only sums pairwise along the innermost axis, so float32 would drift along the others.
        total_type = dtypes.float64 if dtype.is_floating_point else dtype
        result = np.add.reduce(values, axes, total_type.host, keepdims=True)
        if scale != 1:
            result = result * scale
    elif op in ("max", "min"):
        result = (np.maximum if op == "max" else np.minimum).reduce(values, axes, keepdims=True)
    else:
        result = _position(op, values, axes)
    return adopt(backend, np.asarray(result, order="C"), dtype)


def _position(op: Reduction, values: Values, axes: Shape) -> Values:
    kept = [axis for axis in range(values.ndim) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(values.shape)]
    rows = values.transpose([*kept, *axes]).reshape(math.prod(shape), math.prod(values.shape[axis] for axis in axes))
    return (rows.argmax(1) if op == "argmax" else rows.argmin(1)).reshape(shape)
