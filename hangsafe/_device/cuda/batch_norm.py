"""Batch norm, fused with an add and a ReLU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from hangsafe._device import compute, dtypes
from hangsafe._device.cuda import elementwise, pointwise_conv, pointwise_norm
from hangsafe._device.cuda.array import CudaArray, FilterShares
from hangsafe._device.cuda.elementwise import arranged, as_image, new_image
from hangsafe._device.cuda.kernel import THREADS, Kernel, blocks_for, kernel
from hangsafe._device.cuda.pointwise_conv import factors_of
from hangsafe._device.cuda.stream import SCRATCH_WORDS, Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import NormGradients
from hangsafe._device.layout import Shape, channels_last

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_FILE = "norm.cu"


class _Pass(NamedTuple):
    """How one of the kernels is spread over the GPU."""

    lanes: int  # the most threads across a block; a reduction's must fit a warp
    unroll: int  # rows that a thread has in flight
    resident: int  # blocks for each multiprocessor
    reduces: bool  # then its lanes are a template argument


_PASSES = {
    "norm_statistics": _Pass(32, 8, 2, True),
    "norm_apply": _Pass(256, 2, 16, False),
    "norm_sums": _Pass(32, 4, 2, True),
    "norm_input_gradient": _Pass(256, 2, 16, False),
}


class _Plan(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    rows: int
    channels: int
    lanes: int


@lru_cache(maxsize=4096)
def _plan(name: str, shape: Shape, dtype: DType, multiprocessors: int, *flags: object) -> _Plan:
    most_lanes, unroll, resident, reduces = _PASSES[name]
    channels, rows = shape[1], shape[0] * shape[2] * shape[3]
    width = elementwise.pack_width(channels, dtype)
    lanes = min(most_lanes, 1 << (max(channels // width, 1) - 1).bit_length())
    columns = blocks_for(channels, lanes * width)
    slabs = max(blocks_for(rows, THREADS // lanes * unroll), 1)
    # As many rounds as the full grid would need, with the fewest blocks that do it, so that none is left over.
    rounds = blocks_for(slabs, max(resident * multiprocessors // max(columns, 1), 1))
    launch = kernel(_FILE, name, dtype, width, *([lanes] if reduces else []), unroll, *flags)
    return _Plan(launch, (columns, blocks_for(slabs, rounds)), rows, channels, lanes)


def _scratch(queue: Queue, grid: tuple[int, int], channels: int) -> CudaArray | int:
    words = grid[0] + 2 * channels
    if words <= SCRATCH_WORDS:
        return queue.outside.scratch
    return elementwise.copy(queue, 0, queue.empty((words,), dtypes.float64))


def _vector(queue: Queue, values: CudaArray | None, dtype: DType) -> CudaArray | None:
    return None if values is None else arranged(queue, values, (1,), dtype)


def _moments(queue: Queue, x: CudaArray) -> CudaArray | None:
    if factors := factors_of(x):
        return pointwise_conv.moments_of(queue, *factors)
    left = x.storage.moments
    return left.sums if left is not None and left.describe(x) else None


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
    plan = _plan("norm_statistics", x.shape, x.dtype, queue.gpu.multiprocessors)
    arrays, options = (weight, bias, means, variances, batches, statistics), (plan.rows, channels, momentum, eps)
    if moments := _moments(queue, x):
        launch = kernel(_FILE, "norm_from_moments", working)
        launch(queue, "batch_norm", (channels // 4, 1), moments, *arrays, moments.shape[0], *options)
    else:
        scratch = _scratch(queue, plan.grid, channels)
        plan.kernel(queue, "batch_norm", plan.grid, as_image(queue, x), *arrays, scratch, *options)
    for stored, updated in ((mean, means), (variance, variances)):
        if stored is not None and updated is not None and updated.storage is not stored.storage:
            elementwise.copy(queue, updated, stored)
    return statistics


def batch_norm_apply(
    backend: CudaBackend, x: CudaArray, statistics: CudaArray, skip: Any, relu: bool, need_mask: bool
) -> tuple[CudaArray, CudaArray | None]:
    queue, deferring = backend.queue(), backend.deferring()
    if deferring and skip is None and not relu and deferring.is_large(x.shape) and not factors_of(x):
        # A generated kernel does it, so that any activation can join it.
        mean, _, scale, bias = _rows(statistics)
        scaled = _each("mul", _each("sub", x, mean), scale)
        return _as_deferred_image(backend, "add", (scaled, bias), x), None
    kind = "no_skip" if skip is None else "plain_skip" if skip.statistics is None else "normalized_skip"
    launch, grid, rows, channels, lanes = _plan("norm_apply", x.shape, x.dtype, queue.gpu.multiprocessors, kind, relu)
    out, mask = new_image(queue, x.shape, x.dtype), None
    if relu and need_mask:
        mask = queue.empty((rows, channels // elementwise.pack_width(channels, x.dtype)), dtypes.uint8)
    added, added_statistics = skip or (None, None)
    if fused := deferring and pointwise_norm.plan(queue, "norm_apply", (x, added), bool(added_statistics), relu):
        fused(queue, "batch_norm", statistics, added_statistics, out, mask)
    else:
        arrays = as_image(queue, x), statistics, added and as_image(queue, added), added_statistics, out, mask
        launch(queue, "batch_norm", grid, *arrays, rows, channels, lanes)
    return out, mask


def batch_norm_sums(
    backend: CudaBackend,
    grads: Sequence[CudaArray],
    x: CudaArray,
    statistics: CudaArray,
    mask: CudaArray | None,
    need_output: bool,
) -> NormGradients:
    queue, deferring = backend.queue(), backend.deferring()
    if deferring and mask is None and not any(map(factors_of, (x, *grads))) and any(map(deferring.is_deferred, grads)):
        return _deferred_sums(backend, grads, x, statistics)
    grad, more, channels = grads[0], grads[1] if len(grads) > 1 else None, x.shape[1]
    fused = deferring and pointwise_norm.plan(queue, "norm_sums", (x, grad, more), bool(mask))
    if not fused:
        grad, more = as_image(queue, grad), more and as_image(queue, more)
    combined = new_image(queue, x.shape, x.dtype) if more or (mask and need_output) else None
    weight, bias = queue.empty((channels,), statistics.dtype), queue.empty((channels,), statistics.dtype)
    results = statistics, combined, weight, bias
    if fused:
        fused(queue, "batch_norm backward", mask, *results, _scratch(queue, fused.grid, channels))
    else:
        plan = _plan("norm_sums", x.shape, x.dtype, queue.gpu.multiprocessors, bool(more), bool(mask))
        arrays = grad, more, mask, as_image(queue, x), *results, _scratch(queue, plan.grid, channels)
        plan.kernel(queue, "batch_norm backward", plan.grid, *arrays, plan.rows, channels)
    return NormGradients(combined, None, weight, bias) if combined else NormGradients(grad, mask, weight, bias)


def batch_norm_input_gradient(
    backend: CudaBackend, sums: Any, x: CudaArray, statistics: CudaArray, count: int | None
) -> CudaArray:
    queue, deferring = backend.queue(), backend.deferring()
    if deferring and sums.mask is None and deferring.is_deferred(sums.weight):
        return _deferred_input_gradient(backend, sums, x, statistics, count)
    out, share = new_image(queue, x.shape, x.dtype), 1 / count if count else 0
    totals = statistics, arranged(queue, sums.weight, (1,)), arranged(queue, sums.bias, (1,))
    if fused := deferring and pointwise_norm.plan(queue, "norm_input_gradient", (x, sums.output), bool(sums.mask)):
        image, shares = fused.images[0], None
        if image and fused.learns:
            shares = queue.empty((fused.grid[1], x.shape[1], image.shape[1]), dtypes.float32)
        fused(queue, "batch_norm backward", sums.mask, *totals, out, shares, share)
        if image and shares:
            out.storage.filter_shares = FilterShares(shares, image, (out.storage.version, image.storage.version))
        return out
    plan = _plan("norm_input_gradient", x.shape, x.dtype, queue.gpu.multiprocessors, bool(sums.mask))
    arrays = as_image(queue, sums.output), sums.mask, as_image(queue, x), *totals, out
    plan.kernel(queue, "batch_norm backward", plan.grid, *arrays, *plan[2:], share)
    return out


def _rows(statistics: CudaArray) -> list[CudaArray]:
    channels = statistics.shape[1]
    return [statistics.view((channels, 1, 1), (1, 1, 1), row * channels) for row in range(4)]


def _each(op: str, first: Any, second: Any) -> Any:
    return compute.map(op, first, second, dtype=dtypes.working(first.dtype))


def _as_deferred_image(backend: CudaBackend, op: str, operands: Sequence[CudaArray], like: CudaArray) -> CudaArray:
    return backend.map(
        op, operands, like.shape, like.dtype, backend.empty(like.shape, like.dtype, channels_last(like.shape))
    )


def _deferred_sums(
    backend: CudaBackend, grads: Sequence[CudaArray], x: CudaArray, statistics: CudaArray
) -> NormGradients:
    mean, spread, _, _ = _rows(statistics)
    grad = _as_deferred_image(backend, "add" if len(grads) > 1 else "copy", grads, x)
    along = _each("mul", grad, _each("mul", _each("sub", x, mean), spread))
    weight, bias = (
        backend.reduce("sum", each, (0, 2, 3), mean.dtype).view(x.shape[1:2], (1,)) for each in (along, grad)
    )
    return NormGradients(grad, None, weight, bias)


def _deferred_input_gradient(
    backend: CudaBackend, sums: Any, x: CudaArray, statistics: CudaArray, count: int | None
) -> CudaArray:
    (mean, spread, scale, _), grad = _rows(statistics), sums.output
    if count:
        along, level = (_each("mul", compute.reshape(each, mean.shape), 1 / count) for each in (sums.weight, sums.bias))
        grad = _each("sub", _each("sub", grad, level), _each("mul", _each("sub", x, mean), _each("mul", spread, along)))
    return _as_deferred_image(backend, "mul", (grad, scale), x)
