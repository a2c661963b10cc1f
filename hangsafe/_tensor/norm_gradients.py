"""The backward rules of a batch norm and of what is fused with it. Each has two passes: sums, then the input's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hangsafe._device import compute
from hangsafe._device.array import Array
from hangsafe._device.interface import NormGradients, Window
from hangsafe._tensor.aliasing import aliases_of

# Between the passes of a norm that several replicas or ranks share: adds up their sums, and says how many values per
# channel the result covers.
Combine = Callable[[NormGradients], tuple[NormGradients, int]]


def chain(
    count: int | None, grads: list[Array], needs: Sequence[bool], x: Array, statistics: Array, mask: Any
) -> tuple[Array | None, ...]:
    """`count` is how many values per channel the statistics came from; None for running ones."""
    sums = x.backend.batch_norm_sums(grads, x, statistics, mask, needs[3])
    grads.clear()  # frees the terms before the next allocation
    grad_x = x.backend.batch_norm_input_gradient(sums, x, statistics, count) if needs[0] else None
    return grad_x, sums.weight, sums.bias, sums.output


def pooled(
    count: int | None,
    grads: list[Array],
    needs: Sequence[bool],
    window: Window,
    where: Array,
    picked: Array,
    x: Array,
    statistics: Array,
    mask: Any,
) -> tuple[Array | None, ...]:
    """Only the picked values have a gradient, so the sums over them are those over all of `x`."""
    sums = x.backend.batch_norm_sums(grads, picked, statistics, mask, True)
    grads.clear()
    grad_x = x.backend.pooled_norm_input_gradient(sums, where, window, x, statistics, count) if needs[0] else None
    return grad_x, sums.weight, sums.bias, None


def first_pass(grads: list[Array], needs: Sequence[bool], x: Array, statistics: Array, mask: Any) -> tuple[Any, ...]:
    """For each chain that starts with a shared norm. The result is one term for `second_pass`."""
    sums = x.backend.batch_norm_sums(grads, x, statistics, mask, True)
    aliases_of(sums.output.storage)
    return (sums.output, sums.weight, sums.bias), None, None, sums.output


def second_pass(
    combine: Combine, terms: list[tuple[Array, ...]], needs: Sequence[bool], x: Array, statistics: Array
) -> tuple[Array | None, ...]:
    add = functools.partial(compute.map, "add")
    output, weight, bias = (functools.reduce(add, parts) for parts in zip(*terms, strict=True))
    terms.clear()
    if not needs[0]:
        return None, weight, bias
    combined, count = combine(NormGradients(output, None, weight, bias))
    return x.backend.batch_norm_input_gradient(combined, x, statistics, count), weight, bias
