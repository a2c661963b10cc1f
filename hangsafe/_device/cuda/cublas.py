"""Matrix products. cuBLAS is called directly, because CuPy refuses to while a stream is captured."""

from __future__ import annotations

import ctypes
import math
from ctypes import byref, c_longlong, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from hangsafe import _native
from hangsafe._device import compute, dtypes
from hangsafe._device.cuda import cublas_lt, elementwise, libraries, rounded
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.cublas_lt import COMPUTE_32F, DATA_TYPES
from hangsafe._device.cuda.driver import CudaError
from hangsafe._device.cuda.stream import Lane, Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape, row_major

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_COMPUTE_64F = 70
_NO_REDUCED_PRECISION_REDUCTION = 16  # cublasMath_t
_DEFAULT_ALGORITHM = -1
_WORKSPACE = 8 << 20
SHORTEST_PLANNED = 128  # side of a product that is worth a plan of its own
_FAST_PITCH, _PADDED_PITCH = 8, 64  # the tensor cores' kernels need rows that are a multiple of the first apart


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
    first, second, result = ((c_void_p(x.address), DATA_TYPES[dtype], x.pitch, c_longlong(x.step)) for x in (a, b, out))
    arguments = a.transposed, b.transposed, *sizes[1:], byref(number(1)), *first, *second, byref(number(0)), *result
    # Given a workspace, cuBLAS allocates nothing during a capture. Lent for one call, it serves other ops in between.
    handle, workspace = queue.library(open_handle), queue.allocate(_WORKSPACE)
    _call("cublasSetWorkspace_v2", handle, c_void_p(workspace.ptr), c_size_t(_WORKSPACE))
    precision = _COMPUTE_64F if is_double else COMPUTE_32F
    with queue.library_call("matmul"):
        _call("cublasGemmStridedBatchedEx", handle, *arguments, sizes[0], precision, _DEFAULT_ALGORITHM)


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


def matmul(
    backend: CudaBackend, a: CudaArray, b: CudaArray, bias: CudaArray | None = None, wanted: DType | None = None
) -> CudaArray:
    queue, deferring = backend.queue(), backend.deferring()
    if deferring is not None:
        is_large = len(a.shape) == 2 and a.dtype.itemsize == 2 and min(*a.shape, *b.shape) >= SHORTEST_PLANNED
        weight = deferring.original(b, dtypes.float32) if is_large else b
        a, b = deferring.original(a), _narrowed(queue, weight, b.dtype) or deferring.original(b)
        if is_large and (out := _planned(queue, a, b, bias, wanted if wanted is dtypes.float32 else a.dtype)):
            return out
    out = _batched(queue, a, b)
    return out if bias is None else cast(CudaArray, compute.plus_bias(out, bias))


def _narrowed(queue: Queue, x: CudaArray, dtype: DType) -> CudaArray | None:
    return rounded.as_factor(queue, x, dtype) if x.dtype is dtypes.float32 is not dtype else None


def _padded(queue: Queue, shape: Shape, dtype: DType) -> CudaArray:
    pitch = shape[1] + (-shape[1] % _PADDED_PITCH if shape[1] % _FAST_PITCH else 0)
    return queue.empty((shape[0], pitch), dtype).view(shape, (pitch, 1))


def _aligned(queue: Queue, x: CudaArray) -> tuple[Matrices, CudaArray]:
    matrices, x = _as_matrices(queue, x)
    if not matrices.pitch % _FAST_PITCH and not matrices.address % elementwise.ALIGNMENT:
        return matrices, x
    room = _padded(queue, x.shape[::-1] if matrices.transposed else x.shape, x.dtype)
    room = room.view(x.shape, room.strides[::-1]) if matrices.transposed else room
    return _as_matrices(queue, elementwise.copy(queue, x, room))


def _planned(queue: Queue, a: CudaArray, b: CudaArray, bias: CudaArray | None, dtype: DType) -> CudaArray | None:
    (m, k), n = a.shape, b.shape[1]
    (left, a), (right, b) = _aligned(queue, a), _aligned(queue, b)
    bias = bias and (_narrowed(queue, bias, dtype) or elementwise.arranged(queue, bias, (1,), dtype))
    offset = queue.read(bias) if bias else 0
    out = _padded(queue, (m, n), dtype)
    pitches = right.pitch, left.pitch, out.strides[0]
    problem = cublas_lt.Problem((n, m, k), (right.transposed, left.transposed), pitches, a.dtype, dtype, bool(bias))
    if not cublas_lt.multiply(queue, problem, (right.address, left.address, queue.write(out), offset)):
        return None
    # A loss, or another product, reads through this copy. Anything else finds the dense result that it expects.
    return out if out.strides[0] == n else queue.backend.map("copy", (out,), out.shape, dtype)


def _batched(queue: Queue, a: CudaArray, b: CudaArray) -> CudaArray:
    (m, k), n = a.shape[-2:], b.shape[-1]
    out = queue.empty((*a.shape[:-1], n), a.dtype)
    if not k or not math.prod(out.shape):
        return elementwise.copy(queue, 0, out)
    (left, a), (right, b) = _as_matrices(queue, a), _as_matrices(queue, b)
    # Transposing both sides of the product swaps its operands.
    gemm(queue, right, left, Matrices(queue.write(out), False, n, m * n), (math.prod(a.shape[:-2]), n, m, k), a.dtype)
    return out
