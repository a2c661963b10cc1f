"""Running totals, and the reductions that are written in terms of other ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from hangsafe._device import dtypes
from hangsafe._device.dtypes import DType
from hangsafe._tensor import autocasting
from hangsafe._tensor.ops import arguments, creation, shapes
from hangsafe._tensor.ops.arguments import Dims
from hangsafe._tensor.ops.arithmetic import where
from hangsafe._tensor.ops.precision import in_full_precision, widened
from hangsafe._tensor.ops.reductions import Extremes
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


class Range(NamedTuple):
    min: Tensor
    max: Tensor


def _scan(op: str, combine: Callable[[Tensor, Tensor], Tensor], input: Tensor, dim: int) -> Tensor:
    """Each pass doubles how many earlier elements are combined into each one, so there are log2(size) passes."""
    axis = arguments.axis(op, dim, input.ndim)
    size = input.shape[axis] if input.shape else 1
    if size < 2:
        return input.clone()
    for bit in range((size - 1).bit_length()):
        done, rest = input.split([1 << bit, size - (1 << bit)], axis)
        input = shapes.cat([done, combine(input.narrow(axis, 0, rest.shape[axis]), rest)], axis)
    return input


def _total_type(op: str, input: Tensor, dtype: DType | None) -> DType:
    default = autocasting.raised(input._array) if input.is_floating_point() else dtypes.int64
    return arguments.element_type(op, dtype, default)


@export(inplace=True)
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    dtype = _total_type("cumsum", input, dtype)
    return _scan("cumsum", Tensor.add, widened(input.to(dtype)), dim).to(dtype)


@export(inplace=True)
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    dtype = _total_type("cumprod", input, dtype)
    return _scan("cumprod", Tensor.mul, widened(input.to(dtype)), dim).to(dtype)


def _running(op: str, combine: Callable[[Tensor, Tensor], Tensor], input: Tensor, dim: int) -> Extremes:
    values = input.detach()
    is_best = (values == _scan(op, combine, values, dim)) | values.isnan()
    indices = _scan(op, Tensor.maximum, where(is_best, _positions(input, dim), 0), dim)
    return Extremes(input.gather(dim, indices), indices)


def _positions(input: Tensor, dim: int) -> Tensor:
    later = input.shape[dim:]
    return creation.arange(math.prod(later[:1]), device=input.device).reshape(later[:1] + (1,) * len(later[1:]))


@export
def cummax(input: Tensor, dim: int) -> Extremes:
    return _running("cummax", Tensor.maximum, input, dim)


@export
def cummin(input: Tensor, dim: int) -> Extremes:
    return _running("cummin", Tensor.minimum, input, dim)


@export
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    axis = arguments.axis_of("diff", input, dim)
    if n < 0:
        raise ValueError(f"diff: got n={n}, expected 0 or more")
    out = shapes.cat([each for each in ((prepend, input, append) if n else [input]) if each is not None], axis)
    for _ in range(min(n, out.shape[axis])):
        earlier, later = (out.narrow(axis, start, out.shape[axis] - 1) for start in (0, 1))
        out = later ^ earlier if out.dtype is dtypes.bool_ else later - earlier
    return out


@export
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    if dim is None or not input.shape:
        arguments.axes("prod", dim, input.ndim)
        return prod(input.ravel(), 0, dtype=dtype)
    dtype, axis = _total_type("prod", input, dtype), arguments.axis("prod", dim, input.ndim)
    out = widened(input.to(dtype))
    while (size := out.shape[axis]) > 1:
        first, second, odd = out.split([size // 2, size // 2, size % 2], axis)
        out = shapes.cat([first * second, odd], axis)
    return (out.sum(axis, keepdim) + int(not size)).to(dtype)


@export
@in_full_precision
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    if not input.numel():
        return input.sum(dim, keepdim).log()
    top = input.detach().amax(dim, True)
    top = where(top.isinf(), 0, top)
    total = (input - top).exp().sum(dim, keepdim)
    return total.log() + top.reshape(total.shape)


@export
def count_nonzero(input: Tensor, dim: Dims | None = None) -> Tensor:
    return (input != 0).sum(dim)


@export
def nansum(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return input.masked_fill(input.isnan(), 0).sum(dim, keepdim, dtype=dtype)


@export
def nanmean(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    dtype = dtype or arguments.floating("nanmean", input._array).dtype
    return (nansum(input, dim, keepdim, dtype=dtypes.working(dtype)) / (~input.isnan()).sum(dim, keepdim)).to(dtype)


@export
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Range:
    dims = () if dim is None else dim
    return Range(input.amin(dims, keepdim), input.amax(dims, keepdim))


@export("hs")
def var_mean(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = 1,
) -> tuple[Tensor, Tensor]:
    spread = input.var(dim, unbiased, keepdim, correction=correction)
    return spread, input.mean(None if isinstance(dim, bool) else dim, keepdim)


@export("hs")
def std_mean(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = 1,
) -> tuple[Tensor, Tensor]:
    spread = input.std(dim, unbiased, keepdim, correction=correction)
    return spread, input.mean(None if isinstance(dim, bool) else dim, keepdim)


@export
def trace(input: Tensor) -> Tensor:
    if input.ndim != 2:
        raise ValueError(f"trace: got shape {input.shape}, expected a matrix")
    return input.diagonal().sum()
