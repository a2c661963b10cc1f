"""Sums, extremes and moments over some or all dimensions."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hangsafe._base.checks import option
from hangsafe._device import compute, dtypes
from hangsafe._device.array import Array
from hangsafe._device.compute import map as each
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape
from hangsafe._tensor import autocasting
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import arguments, arithmetic, convert, functions, indexing, shapes
from hangsafe._tensor.ops.arguments import Dims
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _reduce(op: Any, x: Array, axes: Shape, dtype: DType, scale: float = 1.0) -> Array:
    if not x.shape:
        return compute.reshape(_reduce(op, compute.reshape(x, (1,)), (0,), dtype, scale), ())
    return x.backend.reduce(op, x, axes, dtype, scale)


def _dropped(x: Array, axes: Shape, keepdim: bool) -> Array:
    return x if keepdim else compute.reshape(x, tuple(n for axis, n in enumerate(x.shape) if axis not in axes))


def _count(shape: Shape, axes: Shape) -> int:
    return math.prod(shape[axis] for axis in axes)


def _summed(op: str, input: Tensor, axes: Shape, keepdim: bool, dtype: DType, scale: float) -> Tensor:
    x = input._array
    total = _reduce("sum", x, axes, dtype, scale)
    shape, kept, own = x.shape, total.shape, x.dtype

    def rule(grad: Array, needs: Sequence[bool]) -> tuple[Array]:
        grad = compute.cast(grad if scale == 1 else each("mul", grad, scale), own)
        return (compute.expand(compute.reshape(grad, kept), shape),)

    return result(op, _dropped(total, axes, keepdim), (input,), rule)


@export
def sum(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    x = input._array
    dtype = arguments.element_type("sum", dtype, autocasting.raised(x) if x.dtype.is_floating_point else dtypes.int64)
    if x.dtype.is_floating_point and not dtype.is_floating_point:
        input = convert.cast(input, dtype)
    return _summed("sum", input, arguments.axes("sum", dim, len(x.shape)), keepdim, dtype, 1.0)


@export
def mean(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    x = input._array
    dtype = arguments.element_type("mean", dtype, x.dtype)
    if not dtype.is_floating_point:
        raise TypeError(f"mean: got {dtype}, expected a floating-point type. Convert it with .float().")
    axes = arguments.axes("mean", dim, len(x.shape))
    count = _count(x.shape, axes)
    return _summed("mean", input, axes, keepdim, dtype, 1 / count if count else math.nan)


def _nonempty_axes(op: str, x: Array, dim: Dims | None) -> Shape:
    axes = arguments.axes(op, dim, len(x.shape))
    if not _count(x.shape, axes):
        raise ValueError(f"{op}: got shape {x.shape}, expected at least one element along the reduced dimensions")
    return axes


def _extreme(op: str, input: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    x = input._array
    axes = _nonempty_axes(op, x, dim)
    best = _reduce(op[-3:], x, axes, x.dtype)

    def rule(grad: Array, needs: Sequence[bool], x: Array, best: Array) -> tuple[Array]:
        winners = each("bitwise_or", each("eq", x, best), each("isnan", x))
        share = each("div", compute.reshape(grad, best.shape), _reduce("sum", winners, axes, dtypes.int64))
        return (compute.where(winners, share, 0, grad.dtype),)

    return result(op, _dropped(best, axes, keepdim), (input,), rule, (x, best))


@export
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _extreme("amax", input, dim, keepdim)


@export
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _extreme("amin", input, dim, keepdim)


def _position(op: str, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    x = input._array
    axes = _nonempty_axes(op, x, None if dim is None else arguments.integer(op, "dim", dim))
    return result(op, _dropped(_reduce("arg" + op[-3:], x, axes, dtypes.int64), axes, keepdim), (input,))


@export
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position("argmax", input, dim, keepdim)


@export
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _position("argmin", input, dim, keepdim)


def _extremes(op: str, input: Tensor, dim: int, keepdim: bool) -> Extremes:
    indices = _position(op, input, dim, True)
    values = indexing.gather(input, dim, indices)
    return Extremes(values, indices) if keepdim else Extremes(shapes.squeeze(values, dim), shapes.squeeze(indices, dim))


@export
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest element; or values and indices along `dim`; or, given a second tensor, `maximum`."""
    if isinstance(dim, Tensor):
        return arithmetic.maximum(input, dim)
    return _extreme("max", input, None, False) if dim is None else _extremes("max", input, dim, keepdim)


@export
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The smallest element; or values and indices along `dim`; or, given a second tensor, `minimum`."""
    if isinstance(dim, Tensor):
        return arithmetic.minimum(input, dim)
    return _extreme("min", input, None, False) if dim is None else _extremes("min", input, dim, keepdim)


def _truth_type(input: Tensor) -> DType:
    return dtypes.uint8 if input.dtype is dtypes.uint8 else dtypes.bool_  # as in PyTorch, whose masks were once bytes


@export
def any(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    arguments.axes("any", dim, len(input._array.shape))
    return convert.cast(sum(convert.cast(input, dtypes.bool_), dim, keepdim) != 0, _truth_type(input))


@export
def all(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    arguments.axes("all", dim, len(input._array.shape))
    return convert.cast(sum(input == 0, dim, keepdim) == 0, _truth_type(input))


def _variance(
    op: str, input: Tensor, dim: Any, unbiased: bool | None, keepdim: bool, correction: float | None
) -> Tensor:
    x = arguments.floating(op, input._array)
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    axes = arguments.axes(op, dim, len(x.shape))
    wide = convert.cast(input, dtypes.working(x.dtype))
    centred = wide - mean(wide, axes, True)
    lost = unbiased if unbiased is not None else 1 if correction is None else correction
    freedom = builtins.max(_count(x.shape, axes) - lost, 0)
    return sum(centred * centred, axes, keepdim) / freedom


@export
def var(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = 1,
) -> Tensor:
    return convert.cast(_variance("var", input, dim, unbiased, keepdim, correction), input.dtype)


@export
def std(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = 1,
) -> Tensor:
    return convert.cast(_root(_variance("std", input, dim, unbiased, keepdim, correction), 2), input.dtype)


def _root(input: Tensor, degree: float) -> Tensor:
    """With a gradient of 0 at 0, where a plain root's is infinite."""
    x = input._array
    out = each("sqrt", x) if degree == 2 else each("pow", x, 1 / degree)

    def rule(grad: Array, needs: Sequence[bool], out: Array) -> tuple[Array]:
        slope = each("div", each("pow", out, 1 - degree), degree)
        return (compute.where(each("eq", out, 0), 0, each("mul", grad, slope), grad.dtype),)

    return result("root", out, (input,), rule, (out,))


@export
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The vector norm of the elements along `dim`."""
    input = convert.cast(input, arguments.element_type("norm", dtype, input.dtype))
    x = arguments.floating("norm", input._array)
    if isinstance(p, str):
        option("norm", "p", p, ("fro",))
    order = 2 if p is None or isinstance(p, str) else p
    axes = arguments.axes("norm", dim, len(x.shape))
    wide = convert.cast(input, dtypes.working(x.dtype))
    if math.isinf(order):
        out = _extreme("amax" if order > 0 else "amin", functions.abs(wide), axes, keepdim)
    elif order == 0:
        out = sum(functions.abs(functions.sign(wide)), axes, keepdim)
    elif order == 1:
        out = sum(functions.abs(wide), axes, keepdim)
    else:
        if order < 1:  # the slope at 0 would be infinite
            wide = wide.masked_fill(wide == 0, 0)
        out = _root(sum(wide * wide if order == 2 else functions.abs(wide) ** order, axes, keepdim), order)
    return convert.cast(out, autocasting.raised(x))
