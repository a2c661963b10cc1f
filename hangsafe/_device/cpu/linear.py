"""Matrix products, through BLAS."""

from __future__ import annotations

import numpy as np

from hangsafe._device.array import Array
from hangsafe._device.cpu.array import Values, adopt, quiet, read_working
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Backend


@quiet
def matmul(backend: Backend, a: Array, b: Array, bias: Array | None = None, wanted: DType | None = None) -> Array:
    out = adopt(backend, np.matmul(_for_blas(read_working(a)), _for_blas(read_working(b)), order="C"), a.dtype)
    return out if bias is None else backend.map("add", (out, bias), out.shape, out.dtype, out)


def _for_blas(matrices: Values) -> Values:
    """NumPy falls back to a slow loop unless rows or columns are contiguous and do not overlap."""
    rows, columns = matrices.shape[-2:]
    down, across = (stride // matrices.itemsize for stride in matrices.strides[-2:])
    if (across == 1 and down >= columns) or (down == 1 and across >= rows):
        return matrices
    return np.ascontiguousarray(matrices)
