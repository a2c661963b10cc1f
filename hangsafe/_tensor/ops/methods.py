"""The ops that are also methods and operators of Tensor."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any

import numpy as np

from hangsafe._base.checks import keywords
from hangsafe._device import dtypes
from hangsafe._tensor.backward import backward
from hangsafe._tensor.ops import (
    activations,
    arithmetic,
    convert,
    creation,
    functions,
    indexing,
    inplace,
    interop,
    products,
    reductions,
    shapes,
)
from hangsafe._tensor.ops.elementwise import Operand
from hangsafe._tensor.tensor import Tensor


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


class Methods:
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
    __matmul__ = matmul = products.matmul
    __rsub__ = _reflected(arithmetic.minus)
    __rtruediv__ = _reflected(arithmetic.over)
    __rfloordiv__ = _reflected(arithmetic.floor_over)
    __rmod__ = _reflected(arithmetic.modulo)
    __rpow__ = _reflected(arithmetic.power)
    __neg__ = neg = functions.neg
    __abs__ = abs = functions.abs
    __invert__ = arithmetic.invert

    __eq__ = _equality(arithmetic.eq)
    __ne__ = _equality(arithmetic.ne)
    __lt__ = lt = arithmetic.lt
    __le__ = le = arithmetic.le
    __gt__ = gt = arithmetic.gt
    __ge__ = ge = arithmetic.ge
    eq = arithmetic.eq
    ne = arithmetic.ne
    equal = arithmetic.equal
    allclose = arithmetic.allclose
    isclose = arithmetic.isclose

    __iadd__ = add_ = inplace.add_
    __isub__ = sub_ = inplace.sub_
    __imul__ = mul_ = inplace.mul_
    __itruediv__ = div_ = inplace.div_
    __ipow__ = pow_ = inplace.pow_
    __ifloordiv__ = inplace.floor_divide_
    __imod__ = inplace.remainder_
    __iand__ = inplace.bitwise_and_
    __ior__ = inplace.bitwise_or_
    __ixor__ = inplace.bitwise_xor_
    clamp_ = inplace.clamp_
    masked_fill_ = inplace.masked_fill_
    copy_ = inplace.copy_
    fill_ = inplace.fill_
    zero_ = inplace.zero_
    uniform_ = inplace.uniform_
    normal_ = inplace.normal_
    relu_ = activations.relu_

    add = arithmetic.add
    sub = arithmetic.sub
    mul = arithmetic.mul
    div = arithmetic.div
    remainder = arithmetic.remainder
    pow = arithmetic.pow
    square = arithmetic.square
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    clamp = arithmetic.clamp
    masked_fill = arithmetic.masked_fill
    where = where
    sign = functions.sign
    reciprocal = functions.reciprocal
    sqrt = functions.sqrt
    rsqrt = functions.rsqrt
    exp = functions.exp
    log = functions.log
    log1p = functions.log1p
    sin = functions.sin
    cos = functions.cos
    sigmoid = functions.sigmoid
    tanh = functions.tanh
    floor = functions.floor
    ceil = functions.ceil
    round = functions.round
    isnan = functions.isnan
    isinf = functions.isinf
    isfinite = functions.isfinite
    relu = activations.relu
    softmax = activations.softmax
    log_softmax = activations.log_softmax

    sum = reductions.sum
    mean = reductions.mean
    max = reductions.max
    min = reductions.min
    amax = reductions.amax
    amin = reductions.amin
    argmax = reductions.argmax
    argmin = reductions.argmin
    topk = reductions.topk
    any = reductions.any
    all = reductions.all
    var = reductions.var
    std = reductions.std
    norm = reductions.norm

    size = shapes.size
    stride = shapes.stride
    reshape = shapes.reshape
    view = shapes.view
    view_as = shapes.view_as
    flatten = shapes.flatten
    squeeze = shapes.squeeze
    unsqueeze = shapes.unsqueeze
    permute = shapes.permute
    transpose = shapes.transpose
    t = shapes.t
    T = property(shapes.reverse_axes)
    expand = shapes.expand
    expand_as = shapes.expand_as
    repeat = shapes.repeat
    flip = shapes.flip
    narrow = shapes.narrow
    split = shapes.split
    chunk = shapes.chunk
    unbind = shapes.unbind

    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    __iter__ = indexing.iterate
    gather = indexing.gather
    index_select = indexing.index_select

    new_empty = _like_self(creation.empty)
    new_zeros = _like_self(creation.zeros)
    new_ones = _like_self(creation.ones)
    new_full = _like_self(creation.full)
    new_tensor = _like_self(creation.tensor)

    backward = backward
    clone = convert.clone
    detach = convert.detach
    data = property(convert.detach, convert.set_data)
    contiguous = convert.contiguous
    is_contiguous = convert.is_contiguous
    to = convert.to
    cpu = convert.cpu
    cuda = convert.cuda
    type_as = convert.type_as
    bool = convert.caster(dtypes.bool_)
    byte = convert.caster(dtypes.uint8)
    int = convert.caster(dtypes.int32)
    long = convert.caster(dtypes.int64)
    half = convert.caster(dtypes.float16)
    bfloat16 = convert.caster(dtypes.bfloat16)
    float = convert.caster(dtypes.float32)
    double = convert.caster(dtypes.float64)

    numpy = interop.numpy
    item = interop.item
    tolist = interop.tolist
    __array__ = interop.as_array
    __index__ = interop.as_index
    __format__ = interop.formatted
    __repr__ = interop.text
    __dlpack__ = interop.to_dlpack
    __dlpack_device__ = interop.dlpack_device
    __deepcopy__ = interop.deep_copy
    __reduce__ = interop.reduce

    def __bool__(self: Any) -> builtins.bool:
        return bool(interop.only_value(self, "bool() of a tensor"))

    def __int__(self: Any) -> builtins.int:
        return int(interop.only_value(self, "int() of a tensor"))

    def __float__(self: Any) -> builtins.float:
        return float(interop.only_value(self, "float() of a tensor"))


for _name, _value in vars(Methods).items():
    if callable(_value) or isinstance(_value, property):
        setattr(Tensor, _name, _value)
