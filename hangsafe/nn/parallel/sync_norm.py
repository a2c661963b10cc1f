"""Batch normalisation over the batches of all replicas and ranks together."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from hangsafe._base.checks import keywords
from hangsafe._device import compute, dtypes
from hangsafe._device.array import Array
from hangsafe._device.interface import NormGradients, Running
from hangsafe._tensor.norm_gradients import Combine
from hangsafe._tensor.ops.norm import Sharing
from hangsafe.dist import world
from hangsafe.nn import tables
from hangsafe.nn.module import Module
from hangsafe.nn.norm import _BatchNorm
from hangsafe.nn.parallel import threads
from hangsafe.nn.parallel.replicas import move

_MEAN, _INVERSE_STD, _COUNT = 0, 1, 3  # rows of a part's statistics; the count takes the place of the bias


class SyncBatchNorm(_BatchNorm):
    """In training, uses the statistics of the whole batch. An add and a ReLU that follow it are fused with it."""

    _ranks = range(2, 64)
    _axes = "(N, C, ...)"
    _replica_of: tuple[int, str] | None = None  # in a replica: the original's id, and its name in the model

    @keywords
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: None = None,
        device: Any = None,
        dtype: dtypes.DType | None = None,
    ) -> None:
        _check_group(process_group)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)

    @classmethod
    @keywords
    def convert_sync_batchnorm(cls, module: Module, process_group: None = None) -> Any:
        """Replaces every batch norm in `module`, keeping its parameters and buffers, and returns the module."""
        _check_group(process_group)
        if not isinstance(module, Module):
            raise TypeError(f"convert_sync_batchnorm: got {type(module).__name__}, expected a hangsafe Module")
        return cls._convert(module, {})

    @classmethod
    def _convert(cls, module: Module, done: dict[Module, Module]) -> Module:
        if module not in done:
            done[module] = module
            if isinstance(module, _BatchNorm) and not isinstance(module, SyncBatchNorm):
                done[module] = object.__new__(cls)
                tables.adopt(done[module], vars(module))
            for name, child in module._modules.items():
                if child is not None:
                    setattr(done[module], name, cls._convert(child, done))
        return done[module]

    def _sharing(self) -> Sharing | None:
        if not self.training or (threads.current() is None and world.size() == 1):
            return None
        return functools.partial(_statistics, self._replica_of or (id(self), ""))

    def _writes_buffers_in_replicas(self) -> bool:
        return False  # only the first replica's are updated


def _check_group(process_group: object) -> None:
    if process_group is not None:
        raise ValueError(f"SyncBatchNorm: got process_group={process_group!r}, expected None: all ranks take part")


def _meet(layer: tuple[int, str], direction: str, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
    replica = threads.current()
    if replica is None:
        return combine([value])
    key, name = layer
    return replica.meet((key, direction), f"{name or 'SyncBatchNorm'}{direction}", value, combine)


def _statistics(
    layer: tuple[int, str], x: Array, weight: Array | None, bias: Array | None, running: Running | None, eps: float
) -> tuple[Array, Combine]:
    backend, count = x.backend, math.prod(x.shape[:1] + x.shape[2:])
    if count:
        part = backend.batch_norm_statistics(x, None, None, None, True, eps)
    else:
        part = compute.full(backend, (4, x.shape[1]), 1, dtypes.working(x.dtype))
    compute.write(_row(part, _COUNT), count)

    def merge(given: list[tuple[Array, Array | None, Array | None, Running | None, Array]]) -> tuple[Array, Array]:
        _, weight, bias, running, x = given[0]
        parts = _stack([each[0] for each in given])
        if world.size() > 1:
            parts = world.get().all_gather(parts)
            parts = compute.reshape(parts, (parts.shape[0] * parts.shape[1], *parts.shape[2:]))
        mean, variance, total = _pool(parts, eps)
        if running is not None:
            _update(running, mean, variance, total)
        return x.backend.batch_norm_statistics(x, weight, bias, Running(mean, variance, None, 0), False, eps), total

    statistics, total = _meet(layer, "", (part, weight, bias, running, x), merge)
    return move(statistics, backend), functools.partial(_share_sums, layer, total)


def _share_sums(layer: tuple[int, str], total: Array, sums: NormGradients) -> tuple[NormGradients, int]:
    """Gives means over the whole batch, and so a count of one: only the device knows how large that batch is."""

    def average(given: list[NormGradients]) -> Array:
        both = total.backend.empty((2, *total.shape), total.dtype)
        for index, terms in enumerate(([each.weight for each in given], [each.bias for each in given])):
            added = functools.reduce(functools.partial(compute.map, "add"), [move(x, total.backend) for x in terms])
            total.backend.map("div", (added, total), total.shape, total.dtype, _row(both, index))
        if world.size() > 1:
            world.get().all_reduce(both)
        return both

    means = move(_meet(layer, " (backward)", sums, average), sums.weight.backend)
    return sums._replace(weight=_row(means, 0), bias=_row(means, 1)), 1


def _row(x: Array, index: int) -> Array:
    return x.view(x.shape[1:], x.strides[1:], index * x.strides[0])


def _stack(parts: Sequence[Array]) -> Array:
    first = parts[0]
    if len(parts) == 1:
        return compute.reshape(first, (1, *first.shape))
    stacked = first.backend.empty((len(parts), *first.shape), first.dtype)
    for index, part in enumerate(parts):
        compute.write(_row(stacked, index), move(part, first.backend))
    return stacked


def _pool(parts: Array, eps: float) -> tuple[Array, Array, Array]:
    """The mean, variance and count of each channel, from (parts, 4, channels).

    Each part adds its own variance and its mean's distance from the whole's, so a large mean swallows nothing.
    """

    def added(terms: Array) -> Array:
        return _row(parts.backend.reduce("sum", terms, (0,), terms.dtype), 0)

    rows = compute.permute(parts, (1, 0, 2))
    means, counts = _row(rows, _MEAN), _row(rows, _COUNT)
    total = added(counts)
    shares = compute.map("div", counts, total)
    mean = added(compute.map("mul", means, shares))
    distances = compute.map("sub", means, mean)
    padded = compute.map("pow", _row(rows, _INVERSE_STD), -2.0)  # each part's variance, plus eps
    spread = compute.map("add", padded, compute.map("mul", distances, distances))
    variance = compute.map("sub", added(compute.map("mul", spread, shares)), eps)
    return mean, compute.map("maximum", variance, 0.0), total


def _update(running: Running, mean: Array, variance: Array, total: Array) -> None:
    backend, batches = mean.backend, running.batches
    if batches is not None:
        backend.map("add", (batches, 1), batches.shape, batches.dtype, batches)
    freedom = compute.map("maximum", compute.map("sub", total, 1.0), 1.0)
    unbiased = compute.map("mul", variance, compute.map("div", total, freedom))
    for average, value in ((running.mean, mean), (running.var, unbiased)):
        change = compute.map("sub", value, average)
        if running.momentum is not None:
            change = compute.map("mul", change, running.momentum)
        elif batches is not None:
            change = compute.map("div", change, batches)
        backend.map("add", (average, change), average.shape, change.dtype, average)
