"""Finding positions, and reading and adding at them along one axis."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING

from hangsafe._device import dtypes
from hangsafe._device.cuda import elementwise
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.kernel import blocks_for, kernel
from hangsafe._device.layout import row_major

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_FIRST_RUN = 128  # ranking within a run this long by looking at all of it beats seven launches of merges


def _indexing(table: CudaArray, axis: int, index: CudaArray) -> tuple[int, bytes]:
    """The kernels' `Indexing` and its rank."""
    across = (*table.strides[:axis], 0, *table.strides[axis + 1 :])
    rank, packed = elementwise.pad_rank(elementwise.collapse(index.shape, [across, index.strides], range(len(across))))
    return rank, packed + struct.pack("2q", table.shape[axis], table.strides[axis])


def gather(backend: CudaBackend, x: CudaArray, axis: int, index: CudaArray) -> CudaArray:
    queue, count = backend.queue(), math.prod(index.shape)
    out = queue.empty(index.shape, x.dtype)
    rank, where = _indexing(x, axis, index)
    launch = kernel("indexing.cu", "gather", x.dtype, rank)
    launch(queue, "indexing", (blocks_for(count), 1), x, index, out, queue.outside.fault, count, where)
    return out


def scatter_add(backend: CudaBackend, values: CudaArray, axis: int, index: CudaArray, size: int) -> CudaArray:
    queue, count = backend.queue(), math.prod(index.shape)
    total = dtypes.working(values.dtype) if values.dtype.is_floating_point else dtypes.int64
    table = elementwise.copy(queue, 0, queue.empty((*index.shape[:axis], size, *index.shape[axis + 1 :]), total))
    values = elementwise.arranged(queue, values, row_major(values.shape))
    rank, where = _indexing(table, axis, index)
    # CUDA adds only unsigned 64-bit integers atomically, which gives the same bits.
    launch = kernel("indexing.cu", "scatter_add", values.dtype, "uint64" if total is dtypes.int64 else total, rank)
    launch(queue, "indexing", (blocks_for(count), 1), values, index, table, queue.outside.fault, count, where)
    return elementwise.arranged(queue, table, table.strides, values.dtype)


def last_mentions(backend: CudaBackend, places: CudaArray, size: int) -> CudaArray:
    queue, count = backend.queue(), places.shape[0]
    out = elementwise.copy(queue, -1, queue.empty((size,), dtypes.int64))
    places = elementwise.arranged(queue, places, (1,))
    kernel("indexing.cu", "last_mentions", dtypes.int64)(
        queue, "indexing", (blocks_for(count), 1), places, out, count, size
    )
    return out


def count_up(backend: CudaBackend, length: int) -> CudaArray:
    queue = backend.queue()
    out = queue.empty((length,), dtypes.int64)
    kernel("indexing.cu", "count_up", dtypes.int64)(queue, "arange", (blocks_for(length), 1), out, length)
    return out


def argsort(backend: CudaBackend, x: CudaArray, descending: bool, count: int) -> CudaArray:
    queue, total, length = backend.queue(), math.prod(x.shape), x.shape[-1]
    keys, order, width = elementwise.arranged(queue, x, row_major(x.shape)), None, _FIRST_RUN
    while order is None or width < 2 * length:
        merged = queue.empty(x.shape, x.dtype), queue.empty(x.shape, dtypes.int64)
        launch = kernel("sort.cu", "sort_runs", x.dtype)
        launch(queue, "sort", (blocks_for(total), 1), keys, order, *merged, total, length, width, count, descending)
        (keys, order), width = merged, 2 * width
    return order.view((*x.shape[:-1], count), order.strides)
