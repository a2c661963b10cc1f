"""Matrix products. cuBLAS is called directly, because CuPy refuses to while a stream is captured."""

from __future__ import annotations

import ctypes
import math
from ctypes import byref, c_longlong, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from hangsafe import _native
from hangsafe._device import dtypes
from hangsafe._device.cuda import elementwise, libraries
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.driver import CudaError
from hangsafe._device.cuda.stream import Lane, Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import row_major

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}  # cudaDataType
_COMPUTE_32F, _COMPUTE_64F = 68, 70
_NO_REDUCED_PRECISION_REDUCTION = 16  # cublasMath_t
_DEFAULT_ALGORITHM = -1
_WORKSPACE = 8 << 20


class Matrices(NamedTuple):
    """A batch as cuBLAS sees it, which is column-major: a row-major matrix is its transpose."""

    address: int
    transposed: bool
    pitch: int
    step: int


def _call(name: str, *arguments: Any) -> None:
    status = getattr(libraries.load("cublas"), name)(*arguments)
    if status:
        raise CudaError(f"{name} failed with cublasStatus_t {status}")


def open_handle(queue: Queue, lane: Lane) -> c_void_p:
    handle = c_void_p()
    with _native.work("loading cuBLAS"):
        _call("cublasCreate_v2", byref(handle))
    _call("cublasSetStream_v2", handle, c_void_p(lane.handle))
    _call("cublasSetMathMode", handle, _NO_REDUCED_PRECISION_REDUCTION)
    return handle


def gemm(queue: Queue, a: Matrices, b: Matrices, out: Matrices, sizes: tuple[int, int, int, int], dtype: DType) -> None:
    """`sizes` are the batch, and cuBLAS's m, n and k."""
    is_double = dtype is dtypes.float64
    number = ctypes.c_double if is_double else ctypes.c_float
    first, second, result = ((c_void_p(x.address), _TYPES[dtype], x.pitch, c_longlong(x.step)) for x in (a, b, out))
    arguments = a.transposed, b.transposed, *sizes[1:], byref(number(1)), *first, *second, byref(number(0)), *result
    # Given a workspace, cuBLAS allocates nothing during a capture. Lent for one call, it serves other ops in between.
    handle, workspace = queue.library(open_handle), queue.allocate(_WORKSPACE)
    _call("cublasSetWorkspace_v2", handle, c_void_p(workspace.ptr), c_size_t(_WORKSPACE))
    compute = _COMPUTE_64F if is_double else _COMPUTE_32F
    with queue.library_call("matmul"):
        _call("cublasGemmStridedBatchedEx", handle, *arguments, sizes[0], compute, _DEFAULT_ALGORITHM)


def _as_matrices(queue: Queue, x: CudaArray) -> tuple[Matrices, CudaArray]:
    """Also returns the array that it describes, which is a copy if no strides of cuBLAS's fit."""
    rows, columns = x.shape[-2:]
    down, across = x.strides[-2:]
    batch = elementwise.collapse(x.shape[:-2], [x.strides[:-2]], range(len(x.shape) - 2))
    if len(batch) == 1:
        if (across == 1 or columns == 1) and (down >= columns or rows == 1):
            return Matrices(queue.read(x), False, columns if rows == 1 else down, batch[0][1]), x
        if (down == 1 or rows == 1) and (across >= rows or columns == 1):
            return Matrices(queue.read(x), True, rows if columns == 1 else across, batch[0][1]), x
    return _as_matrices(queue, elementwise.copy(queue, x, queue.empty(x.shape, x.dtype, row_major(x.shape))))


def matmul(backend: CudaBackend, a: CudaArray, b: CudaArray) -> CudaArray:
    queue = backend.queue()
    (m, k), n = a.shape[-2:], b.shape[-1]
    out = queue.empty((*a.shape[:-1], n), a.dtype)
    if not k or not math.prod(out.shape):
        return elementwise.copy(queue, 0, out)
    (left, a), (right, b) = _as_matrices(queue, a), _as_matrices(queue, b)
    # Transposing both sides of the product swaps its operands.
    gemm(queue, right, left, Matrices(queue.write(out), False, n, m * n), (math.prod(a.shape[:-2]), n, m, k), a.dtype)
    return out
