"""Gives Tensor its operators and properties, and the methods that the files beside this one export."""

from __future__ import annotations

import builtins
import importlib
import os
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from hangsafe._base import missing
from hangsafe._base.checks import keywords
from hangsafe._device import dtypes
from hangsafe._tensor.ops import (
    arithmetic,
    convert,
    creation,
    formulas,
    functions,
    indexing,
    inplace,
    interop,
    products,
    shapes,
)
from hangsafe._tensor.ops.elementwise import Operand
from hangsafe._tensor.ops.registry import IN_PLACE, PLACES
from hangsafe._tensor.tensor import Tensor

LEFT_OUT = ("to_sparse", "imag", "angle", "stft", "inverse", "det", "svd")


def _reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Any, Operand], Tensor]:
    return lambda self, other: function(other, self)


def _equality(function: Callable[[Any, Any], Tensor]) -> Any:
    """`tensor == None` is False, not an error."""
    comparable = (Tensor, int, float, np.generic, np.ndarray)
    return lambda self, other: function(self, other) if isinstance(other, comparable) else NotImplemented


def _like_self(create: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return create(*args, **{"dtype": self.dtype, "device": self.device, **kwargs})

    return method


@keywords
def where(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
    return arithmetic.where(condition, self, other)


if TYPE_CHECKING:
    from hangsafe._names.Tensor import Exported
else:
    Exported = object


class Methods(Exported):
    """To a type checker, the base class of Tensor. At run time its contents are copied into Tensor."""

    __add__ = __radd__ = arithmetic.plus
    __sub__ = arithmetic.minus
    __mul__ = __rmul__ = arithmetic.times
    __truediv__ = arithmetic.over
    __floordiv__ = arithmetic.floor_over
    __mod__ = arithmetic.modulo
    __pow__ = arithmetic.power
    __and__ = __rand__ = arithmetic.bit_and
    __or__ = __ror__ = arithmetic.bit_or
    __xor__ = __rxor__ = arithmetic.bit_xor
    __lshift__ = formulas.bitwise_left_shift
    __rshift__ = formulas.bitwise_right_shift
    __rlshift__ = _reflected(formulas.bitwise_left_shift)
    __rrshift__ = _reflected(formulas.bitwise_right_shift)
    __pos__ = formulas.positive
    __matmul__ = products.matmul
    __rsub__ = _reflected(arithmetic.minus)
    __rtruediv__ = _reflected(arithmetic.over)
    __rfloordiv__ = _reflected(arithmetic.floor_over)
    __rmod__ = _reflected(arithmetic.modulo)
    __rpow__ = _reflected(arithmetic.power)
    __neg__ = functions.neg
    __abs__ = functions.abs
    __invert__ = arithmetic.bitwise_not

    __eq__ = _equality(arithmetic.eq)
    __ne__ = _equality(arithmetic.ne)
    __lt__ = arithmetic.lt
    __le__ = arithmetic.le
    __gt__ = arithmetic.gt
    __ge__ = arithmetic.ge

    __iadd__ = inplace.add_
    __isub__ = inplace.sub_
    __imul__ = inplace.mul_
    __itruediv__ = inplace.div_
    __ipow__ = inplace.pow_
    __ifloordiv__ = inplace.floor_divide_
    __imod__ = inplace.remainder_
    __iand__ = inplace.bitwise_and_
    __ior__ = inplace.bitwise_or_
    __ixor__ = inplace.bitwise_xor_

    where = where

    T = property(shapes.reverse_axes)
    mT = property(lambda self: shapes.transpose(self, -2, -1))

    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    __iter__ = indexing.iterate

    new_empty = _like_self(creation.empty)
    new_zeros = _like_self(creation.zeros)
    new_ones = _like_self(creation.ones)
    new_full = _like_self(creation.full)
    new_tensor = _like_self(creation.tensor)

    data = property(convert.detach, convert.set_data)
    bool = convert.caster(dtypes.bool_)
    byte = convert.caster(dtypes.uint8)
    char = convert.caster(dtypes.int8)
    short = convert.caster(dtypes.int16)
    int = convert.caster(dtypes.int32)
    long = convert.caster(dtypes.int64)
    half = convert.caster(dtypes.float16)
    bfloat16 = convert.caster(dtypes.bfloat16)
    float = convert.caster(dtypes.float32)
    double = convert.caster(dtypes.float64)

    __array__ = interop.as_array
    __index__ = interop.as_index
    __format__ = interop.formatted
    __repr__ = interop.text
    __dlpack__ = interop.to_dlpack
    __dlpack_device__ = interop.dlpack_device
    __deepcopy__ = interop.deep_copy
    __reduce__ = interop.reduce

    def __contains__(self: Any, value: Operand) -> builtins.bool:
        return bool(arithmetic.eq(self, value).any())

    def __reversed__(self: Any) -> Tensor:
        return shapes.flip(self, 0)

    def __bool__(self: Any) -> builtins.bool:
        return bool(interop.only_value(self, "bool() of a tensor"))

    def __int__(self: Any) -> builtins.int:
        return int(interop.only_value(self, "int() of a tensor"))

    def __float__(self: Any) -> builtins.float:
        return float(interop.only_value(self, "float() of a tensor"))


def _left_out(name: str) -> property:
    def refuse(self: Tensor) -> None:
        raise missing.error("Tensor", name, ())

    return property(refuse)


def _attach() -> None:
    for family in pkgutil.iter_modules([os.path.dirname(__file__)]):
        importlib.import_module(f"{__package__}.{family.name}")
    own = {name: value for name, value in vars(Methods).items() if callable(value) or isinstance(value, property)}
    overwriting = {name: inplace.overwriting(name, function) for name, function in PLACES[IN_PLACE].items()}
    for name, value in (overwriting | PLACES["Tensor"] | own).items():
        setattr(Tensor, name, value)
    for name in LEFT_OUT:  # a `__getattr__` would slow down every attribute
        setattr(Tensor, name, _left_out(name))


_attach()
