"""Arithmetic, comparisons and logic, with broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hangsafe._base.checks import option
from hangsafe._device import compute, dtypes
from hangsafe._device.array import Array
from hangsafe._device.compute import map as each
from hangsafe._tensor import fusion
from hangsafe._tensor.aliasing import aliases_of
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import convert
from hangsafe._tensor.ops.elementwise import Binary, Method, Operand, align, binary, common_type, ranked, unary
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

Needs = Sequence[bool]
Gradients = Sequence[Array | None]


def _add_rule(grad: Array, needs: Needs) -> Gradients:
    if needs[0] and needs[1]:
        aliases_of(grad.storage)
    return grad, grad


def _sub_rule(grad: Array, needs: Needs) -> Gradients:
    return grad, each("neg", grad) if needs[1] else None


def _mul_rule(grad: Array, needs: Needs, a: Any, b: Any) -> Gradients:
    return each("mul", grad, b) if needs[0] else None, each("mul", grad, a) if needs[1] else None


def _div_rule(grad: Array, needs: Needs, a: Any, b: Any) -> Gradients:
    over_b = each("div", grad, b)
    return over_b, each("neg", each("mul", over_b, each("div", a, b, dtype=grad.dtype))) if needs[1] else None


def _flat_rule(grad: Array, needs: Needs) -> Gradients:
    return [compute.full(grad.backend, grad.shape, 0, grad.dtype) if needed else None for needed in needs]


def _atan2_rule(grad: Array, needs: Needs, a: Any, b: Any) -> Gradients:
    wide = dtypes.working(grad.dtype)
    squares = [each("mul", x, x, dtype=wide) if isinstance(x, Array) else x * x for x in (a, b)]
    share = each("div", grad, each("add", *squares), dtype=wide)
    return each("mul", share, b) if needs[0] else None, each("neg", each("mul", share, a)) if needs[1] else None


def _remainder_rule(grad: Array, needs: Needs, a: Any, b: Any) -> Gradients:
    return grad, each("neg", each("mul", grad, each("floor_divide", a, b, dtype=grad.dtype))) if needs[1] else None


def _pow_rule(grad: Array, needs: Needs, a: Any, b: Any) -> Gradients:
    dtype = grad.dtype
    if not isinstance(b, Array):
        slope = 0 if b == 0 else each("mul", a if b == 2 else each("pow", a, b - 1), b)
        return each("mul", grad, slope), None
    if not isinstance(a, Array):
        a = compute.full(grad.backend, (), a, dtypes.working(dtype))
    grad_a = grad_b = None
    if needs[0]:
        slope = each("mul", each("pow", a, each("sub", b, 1, dtype=dtype), dtype=dtype), b)
        grad_a = each("mul", grad, compute.where(each("eq", b, 0), 0, slope, dtype))
    if needs[1]:
        slope = each("mul", each("pow", a, b, dtype=dtype), each("log", a, dtype=dtype))
        flat = each("bitwise_and", each("eq", a, 0), each("ge", b, 0))
        grad_b = each("mul", grad, compute.where(flat, 0, slope, dtype))
    return grad_a, grad_b


def _extreme_rule(loses: str) -> Callable[..., Gradients]:
    def rule(grad: Array, needs: Needs, a: Any, b: Any) -> Gradients:
        dtype = grad.dtype
        shared = compute.where(each("eq", a, b, dtype=dtype), each("mul", grad, 0.5), grad, dtype)
        return [
            compute.where(each(loses, own, other, dtype=dtype), 0, shared, dtype) if needed else None
            for needed, own, other in ((needs[0], a, b), (needs[1], b, a))
        ]

    return rule


_add: Binary = binary("add", "bif", _add_rule)
minus: Binary = binary("sub", "if", _sub_rule)
times: Binary = binary("mul", "bif", _mul_rule, ("b", "a"))
over: Binary = binary("div", "f", _div_rule, ("b", "ab"))
floor_over: Binary = binary("floor_divide", "if", _flat_rule)
modulo: Binary = binary("remainder", "if", _remainder_rule, ("", "ab"))
power: Binary = binary("pow", "if", _pow_rule, ("ab", "ab"))
bit_and: Binary = binary("bitwise_and", "bi")
bit_or: Binary = binary("bitwise_or", "bi")
bit_xor: Binary = binary("bitwise_xor", "bi")
_atan2: Binary = binary("atan2", "f", _atan2_rule, ("ab", "ab"))
_maximum: Binary = binary("maximum", "bif", _extreme_rule("lt"), ("ab", "ab"))
_minimum: Binary = binary("minimum", "bif", _extreme_rule("gt"), ("ab", "ab"))


def plus(a: Tensor, b: Any) -> Tensor:
    if isinstance(b, Tensor) and (a._pending is not None or b._pending is not None):
        fused = fusion.fuse("add", a, b)
        if fused is None:
            fused = fusion.fuse("add", b, a)
        if fused is not None:
            return fused
    return _add(a, b)


def scaled(other: Any, alpha: float) -> Any:
    return other if alpha == 1 else other * alpha


@export
def add(input: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    return (plus if isinstance(input, Tensor) else _add)(input, scaled(other, alpha))


@export(aliases="subtract")
def sub(input: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    return minus(input, scaled(other, alpha))


@export(aliases="multiply")
def mul(input: Tensor, other: Operand) -> Tensor:
    return times(input, other)


@export(aliases="divide true_divide")
def div(input: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return over(input, other)
    option("div", "rounding_mode", rounding_mode, ("floor", "trunc"))
    if rounding_mode == "floor":
        return floor_over(input, other)
    if (quotient := over(input, other)).dtype is (floor := floor_over(input, other)).dtype:
        return quotient.trunc()
    return floor + ((floor < 0) & (floor * other != input))


@export
def floor_divide(input: Tensor, other: Operand) -> Tensor:
    return floor_over(input, other)


@export(aliases="arctan2")
def atan2(input: Tensor, other: Operand) -> Tensor:
    return _atan2(input, other)


@export
def bitwise_and(input: Tensor, other: Operand) -> Tensor:
    return bit_and(input, other)


@export
def bitwise_or(input: Tensor, other: Operand) -> Tensor:
    return bit_or(input, other)


@export
def bitwise_xor(input: Tensor, other: Operand) -> Tensor:
    return bit_xor(input, other)


@export
def remainder(input: Tensor, other: Operand) -> Tensor:
    return modulo(input, other)


@export
def pow(input: Operand, exponent: Operand) -> Tensor:
    return power(input, exponent)


@export(inplace=True)
def square(input: Tensor) -> Tensor:
    return power(input, 2)


@export
def maximum(input: Tensor, other: Tensor) -> Tensor:
    return _maximum(input, other)


@export
def minimum(input: Tensor, other: Tensor) -> Tensor:
    return _minimum(input, other)


def _comparison(op: str, aliases: str = "") -> Method:
    apply = binary(op)

    def compare(input: Tensor, other: Operand) -> Tensor:
        if type(other) is int and _is_narrow_integer(input):
            limits = np.iinfo(input.dtype.host)
            if not limits.min <= other <= limits.max:  # such as a uint8 mask against an ignore_index of -100
                input = convert.cast(input, dtypes.int64)
        return apply(input, other)

    compare.__name__ = compare.__qualname__ = op
    return export(inplace=True, aliases=aliases)(compare)


def _is_narrow_integer(input: Tensor) -> bool:
    return input.dtype in (dtypes.uint8, dtypes.int8, dtypes.int16, dtypes.int32)


eq: Method = _comparison("eq")
ne: Method = _comparison("ne", "not_equal")
lt: Method = _comparison("lt", "less")
le: Method = _comparison("le", "less_equal")
gt: Method = _comparison("gt", "greater")
ge: Method = _comparison("ge", "greater_equal")


@export(inplace=True)
def bitwise_not(input: Tensor) -> Tensor:
    if input.dtype.is_floating_point:
        raise TypeError(f"bitwise_not: got a tensor of {input.dtype}, expected integers or bools")
    return unary("bitwise_not", input, None, to_float=False)


@export("hs")
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Tensor:
    """Given only a condition, a tuple of the positions where it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if condition._array.dtype is not dtypes.bool_:
        raise TypeError(f"where: got a condition of {condition.dtype}, expected hangsafe.bool")
    inputs, values, shape, backend = align("where", (condition, input, other))
    out = backend.map("where", values, shape, common_type(ranked(values[1]), ranked(values[2])))

    def rule(grad: Array, needs: Needs, chosen: Array) -> Gradients:
        return (
            None,
            compute.where(chosen, grad, 0, grad.dtype) if needs[1] else None,
            compute.where(chosen, 0, grad, grad.dtype) if needs[2] else None,
        )

    return result("where", out, inputs, rule, values[:1])


@export(inplace=True)
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if mask._array.dtype is not dtypes.bool_:
        raise TypeError(f"masked_fill: got a mask of {mask.dtype}, expected hangsafe.bool")
    if not isinstance(value, Tensor) and not input.dtype.is_floating_point:
        value = bool(value) if input.dtype is dtypes.bool_ else int(value)
    return convert.cast(where(mask, value, input), input.dtype)


@export(inplace=True, aliases="clip")
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if min is None and max is None:
        raise ValueError("clamp: got no bounds, expected `min`, `max` or both")
    inputs, values, shape, backend = align("clamp", [input, *(bound for bound in (min, max) if bound is not None)])
    op = "maximum" if max is None else "minimum" if min is None else "clamp"
    out = backend.map(op, values, shape, common_type(*map(ranked, values)))

    def rule(grad: Array, needs: Needs, x: Array, *bounds: Any) -> Gradients:
        dtype = grad.dtype
        low = -math.inf if op == "minimum" else bounds[0]
        high = math.inf if op == "maximum" else bounds[-1]
        inside = each("bitwise_and", each("ge", x, low, dtype=dtype), each("le", x, high, dtype=dtype))
        grads = [compute.where(inside, grad, 0, dtype)]
        if any(needs[1:]):
            above = each("gt", each("maximum", x, low, dtype=dtype), high)
            below = each("gt", each("lt", x, low, dtype=dtype), above)
            masks = {"maximum": [below], "minimum": [above], "clamp": [below, above]}[op]
            grads += [compute.where(mask, grad, 0, dtype) for mask in masks]
        return grads

    return result("clamp", out, inputs, rule, values)


@export
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    if rtol < 0 or atol < 0:
        raise ValueError(f"isclose: got rtol={rtol} and atol={atol}, expected 0 or more")
    a, b = (each.byte() if each.dtype is dtypes.bool_ else each.detach() for each in (input, other))
    gap = minus(_maximum(a, b), _minimum(a, b))
    close = eq(a, b) | (le(gap, b.abs() * rtol + atol) & gap.isfinite())
    return close | (a.isnan() & b.isnan()) if equal_nan else close


@export
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@export
def equal(input: Tensor, other: Tensor) -> bool:
    return input._array.shape == other._array.shape and bool(eq(input, other).all())
