"""Batch norm, fused with an add and a ReLU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from hangsafe import dtypes
from hangsafe.backends.cuda import elementwise
from hangsafe.backends.cuda.array import CudaArray
from hangsafe.backends.cuda.elementwise import arranged, as_image, new_image
from hangsafe.backends.cuda.kernel import THREADS, blocks_for, kernel
from hangsafe.backends.cuda.stream import SCRATCH_WORDS, Queue
from hangsafe.backends.interface import NormGradients
from hangsafe.dtypes import DType
from hangsafe.layout import Shape

if TYPE_CHECKING:
    from hangsafe.backends.cuda.backend import CudaBackend

_FILE = "norm.cu"
_UNROLL = 4  # as in the kernels
_LANES = 8  # threads across a block: 128 bytes of each row
# Blocks per multiprocessor. A reduction pays for each block with atomics.
_REDUCING_BLOCKS, _MAPPING_BLOCKS = 2, 8


class _Tiling(NamedTuple):
    template: tuple[DType, int, int]  # T, V, LANES
    rows: int
    channels: int
    reducing: tuple[int, int]
    mapping: tuple[int, int]


@lru_cache(maxsize=1024)
def _tiling(shape: Shape, dtype: DType, multiprocessors: int) -> _Tiling:
    channels, rows = shape[1], shape[0] * shape[2] * shape[3]
    width = elementwise.pack_width(channels, dtype)
    lanes = min(32 if width == 1 else _LANES, 1 << (max(channels // width, 1) - 1).bit_length())
    columns = blocks_for(channels, lanes * width)
    slabs = max(blocks_for(rows, THREADS // lanes * _UNROLL), 1)

    def grid(per_multiprocessor: int) -> tuple[int, int]:
        # As many rounds as the full grid would need, with the fewest blocks that do it, so that none is left over.
        rounds = blocks_for(slabs, max(per_multiprocessor * multiprocessors // max(columns, 1), 1))
        return columns, blocks_for(slabs, rounds)

    return _Tiling((dtype, width, lanes), rows, channels, grid(_REDUCING_BLOCKS), grid(_MAPPING_BLOCKS))


def _tile(queue: Queue, x: CudaArray) -> _Tiling:
    return _tiling(x.shape, x.dtype, queue.gpu.multiprocessors)


def _scratch(queue: Queue, tiling: _Tiling) -> CudaArray | int:
    words = tiling.reducing[0] + 2 * tiling.channels
    if words <= SCRATCH_WORDS:
        return queue.outside.scratch
    return elementwise.copy(queue, 0, queue.empty((words,), dtypes.float64))


def _vector(queue: Queue, values: CudaArray | None, dtype: DType) -> CudaArray | None:
    return None if values is None else arranged(queue, values, (1,), dtype)


def batch_norm_statistics(
    backend: CudaBackend,
    x: CudaArray,
    weight: CudaArray | None,
    bias: CudaArray | None,
    running: Any,
    training: bool,
    eps: float,
) -> CudaArray:
    queue, working, channels = backend.queue(), dtypes.working(x.dtype), x.shape[1]
    weight, bias = _vector(queue, weight, working), _vector(queue, bias, working)
    mean, variance, batches, momentum = running or (None, None, None, 0.0)
    means, variances = _vector(queue, mean, working), _vector(queue, variance, working)
    statistics = queue.empty((4, channels), working)
    if not training:
        launch = kernel(_FILE, "norm_running_statistics", working)
        launch(
            queue, "batch_norm", (blocks_for(channels), 1), means, variances, weight, bias, statistics, channels, eps
        )
        return statistics
    if not math.prod(x.shape):
        return elementwise.copy(queue, 0, statistics)

    if momentum is None:
        momentum = -1.0 if batches else 0.0
        if batches:
            elementwise.apply(queue, "add", (batches, 1), batches.dtype, batches)
    tiling = _tile(queue, x)
    arrays = as_image(queue, x), weight, bias, means, variances, batches, statistics, _scratch(queue, tiling)
    launch = kernel(_FILE, "norm_statistics", *tiling.template)
    launch(queue, "batch_norm", tiling.reducing, *arrays, tiling.rows, channels, momentum, eps)
    for stored, updated in ((mean, means), (variance, variances)):
        if updated is not None and updated.storage is not stored.storage:
            elementwise.copy(queue, updated, stored)
    return statistics


def batch_norm_apply(
    backend: CudaBackend, x: CudaArray, statistics: CudaArray, skip: CudaArray | None, relu: bool, need_mask: bool
) -> tuple[CudaArray, CudaArray | None]:
    queue = backend.queue()
    tiling = _tile(queue, x)
    out = new_image(queue, x.shape, x.dtype)
    mask = None
    if relu and need_mask:
        mask = queue.empty((tiling.rows, tiling.channels // tiling.template[1]), dtypes.uint8)
    arrays = as_image(queue, x), skip and as_image(queue, skip), statistics, out, mask
    launch = kernel(_FILE, "norm_apply", *tiling.template, skip is not None, relu)
    launch(queue, "batch_norm", tiling.mapping, *arrays, tiling.rows, tiling.channels)
    return out, mask


def batch_norm_sums(
    backend: CudaBackend,
    grads: Sequence[CudaArray],
    x: CudaArray,
    statistics: CudaArray,
    mask: CudaArray | None,
    need_output: bool,
) -> NormGradients:
    queue = backend.queue()
    tiling = _tile(queue, x)
    grad = as_image(queue, grads[0])
    more = as_image(queue, grads[1]) if len(grads) > 1 else None
    combined = new_image(queue, x.shape, x.dtype) if more or (mask and need_output) else None
    weight, bias = queue.empty((tiling.channels,), statistics.dtype), queue.empty((tiling.channels,), statistics.dtype)
    arrays = grad, more, mask, as_image(queue, x), statistics, combined, weight, bias, _scratch(queue, tiling)
    launch = kernel(_FILE, "norm_sums", *tiling.template, more is not None, mask is not None)
    launch(queue, "batch_norm backward", tiling.reducing, *arrays, tiling.rows, tiling.channels)
    return NormGradients(combined, None, weight, bias) if combined else NormGradients(grad, mask, weight, bias)


def batch_norm_input_gradient(
    backend: CudaBackend, sums: Any, x: CudaArray, statistics: CudaArray, count: int | None
) -> CudaArray:
    queue = backend.queue()
    tiling = _tile(queue, x)
    out = new_image(queue, x.shape, x.dtype)
    totals = arranged(queue, sums.weight, (1,)), arranged(queue, sums.bias, (1,))
    arrays = as_image(queue, sums.output), sums.mask, as_image(queue, x), statistics, *totals, out
    launch = kernel(_FILE, "norm_input_gradient", *tiling.template, sums.mask is not None)
    launch(
        queue, "batch_norm backward", tiling.mapping, *arrays, tiling.rows, tiling.channels, 1 / count if count else 0
    )
    return out
