"""Elementwise functions that are written in terms of others."""

from __future__ import annotations

import math

from hangsafe._device import dtypes
from hangsafe._tensor.ops.arithmetic import atan2, where
from hangsafe._tensor.ops.convert import cast
from hangsafe._tensor.ops.elementwise import Operand, common_type, ranked
from hangsafe._tensor.ops.precision import in_floats
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


@export(inplace=True)
@in_floats
def tan(input: Tensor) -> Tensor:
    return input.sin() / input.cos()


@export(inplace=True, aliases="arcsin")
@in_floats
def asin(input: Tensor) -> Tensor:
    return atan2(input, ((1 - input) * (1 + input)).sqrt())


@export(inplace=True, aliases="arccos")
@in_floats
def acos(input: Tensor) -> Tensor:
    return atan2(((1 - input) * (1 + input)).sqrt(), input)


@export(inplace=True, aliases="arctan")
def atan(input: Tensor) -> Tensor:
    return atan2(input, 1)


@export(inplace=True)
@in_floats
def sinh(input: Tensor) -> Tensor:
    return (input.expm1() - (-input).expm1()) / 2


@export(inplace=True)
@in_floats
def cosh(input: Tensor) -> Tensor:
    return (input.exp() + (-input).exp()) / 2


@export(aliases="arcsinh")
@in_floats
def asinh(input: Tensor) -> Tensor:
    side = where(input < 0, -1, 1)  # not `sign`, which would make the slope 0 at 0
    size = input * side
    small = size.clamp(max=1e9)  # the square must not overflow; from there on, asinh is log(2 * size)
    return side * ((small + small * small / (1 + (1 + small * small).sqrt())).log1p() + _log_above(size, 1e9))


def _log_above(input: Tensor, limit: float) -> Tensor:
    return (where(input > limit, input, limit) / limit).log()


@export(aliases="arccosh")
@in_floats
def acosh(input: Tensor) -> Tensor:
    return (input - 1 + (input - 1).sqrt() * (input + 1).sqrt()).log1p()


@export(inplace=True, aliases="arctanh")
@in_floats
def atanh(input: Tensor) -> Tensor:
    return (input.log1p() - (-input).log1p()) / 2


@export
@in_floats
def exp2(input: Tensor) -> Tensor:
    return 2.0**input


@export
@in_floats
def sinc(input: Tensor) -> Tensor:
    angle = where(input == 0, 1, input) * math.pi
    return where(input == 0, 1, angle.sin() / angle)


@export(inplace=True)
@in_floats
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    if eps is not None:
        input = where(input < eps, eps, input.clamp(max=1 - eps))
    return (input / (1 - input)).log()


@export
@in_floats
def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, and 0 where `input` is 0."""
    x, y = _tensors(input, other)
    return x * where((x == 0) & (y <= 0) | (x == 0) & y.isinf(), 1, y).log()


@export
@in_floats
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    top = input.detach().maximum(other.detach())
    top = where(top.isinf(), 0, top)
    return ((input - top).exp() + (other - top).exp()).log() + top


@export
@in_floats
def hypot(input: Tensor, other: Tensor) -> Tensor:
    return cast((input.double().square() + other.double().square()).sqrt(), input.dtype)


@export
@in_floats
def deg2rad(input: Tensor) -> Tensor:
    return input * (math.pi / 180)


@export
@in_floats
def rad2deg(input: Tensor) -> Tensor:
    return input * (180 / math.pi)


@export(inplace=True)
@in_floats
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return input + weight * (end - input)


@export(inplace=True)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return input.add(tensor1 * tensor2, alpha=value)


@export(inplace=True)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return input.add(tensor1 / tensor2, alpha=value)


@export
def positive(input: Tensor) -> Tensor:
    return input


@export("hs")
def rsub(input: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    return other - input * alpha


@export(inplace=True, aliases="fix")
def trunc(input: Tensor) -> Tensor:
    return where(input < 0, input.ceil(), input.floor())


@export(inplace=True)
def frac(input: Tensor) -> Tensor:
    return input - trunc(input)


def _tensors(input: Operand, other: Operand) -> tuple[Tensor, Tensor]:
    """Both as tensors of their common type."""
    dtype = common_type(*[ranked(each._array if isinstance(each, Tensor) else each) for each in (input, other)])
    like = input if isinstance(input, Tensor) else other
    assert isinstance(like, Tensor)
    x, y = (
        cast(each, dtype) if isinstance(each, Tensor) else like.new_full((), each, dtype=dtype)
        for each in (input, other)
    )
    return x, y


@export(inplace=True)
def fmod(input: Tensor, other: Operand) -> Tensor:
    """The remainder with the sign of `input`."""
    x, y = _tensors(input, other)
    if not x.dtype.is_floating_point:
        return cast(x.long().abs() % y.long().abs() * x.sign(), x.dtype)
    side = where(x < 0, -1, 1)
    return x * side % y.abs() * side


@export
def signbit(input: Tensor) -> Tensor:
    return (input < 0) | (input.reciprocal() < 0)


@export
@in_floats
def copysign(input: Tensor, other: Operand) -> Tensor:
    x, y = _tensors(input, other)
    return where(signbit(y), -x.abs(), x.abs())


@export
def fmax(input: Tensor, other: Tensor) -> Tensor:
    return where((input >= other) | other.isnan(), input, other)


@export
def fmin(input: Tensor, other: Tensor) -> Tensor:
    return where((input <= other) | other.isnan(), input, other)


@export(inplace=True)
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    return input.clamp(min=min)


@export(inplace=True)
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    return input.clamp(max=max)


@export
def isposinf(input: Tensor) -> Tensor:
    return input == math.inf


@export
def isneginf(input: Tensor) -> Tensor:
    return input == -math.inf


@export(inplace=True)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not input.dtype.is_floating_point:
        return input.clone()
    largest = dtypes.finfo(input.dtype).max
    out = where(isposinf(input), largest if posinf is None else posinf, input)
    out = where(isneginf(input), -largest if neginf is None else neginf, out)
    return where(input.isnan(), nan or 0.0, out)


@export(inplace=True)
def logical_not(input: Tensor) -> Tensor:
    return input == 0


@export(inplace=True)
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    return input.bool() & other.bool()


@export(inplace=True)
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    return input.bool() | other.bool()


@export(inplace=True)
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    return input.bool() ^ other.bool()


def _shifted(op: str, input: Operand, other: Operand) -> tuple[Tensor, Tensor]:
    x, count = _tensors(input, other)
    if x.dtype.is_floating_point or x.dtype is dtypes.bool_:
        raise TypeError(f"{op}: got tensors of {x.dtype}, expected integers")
    return x, count.long()


@export(inplace=True)
def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    x, count = _shifted("bitwise_left_shift", input, other)
    return cast(x.long() * 2**count, x.dtype)


@export(inplace=True)
def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    x, count = _shifted("bitwise_right_shift", input, other)
    count = where(count < 0, 64, count.clamp(max=64))
    return cast(x.long() // 2 ** (count // 2) // 2 ** (count - count // 2), x.dtype)  # 2**63 itself does not fit
