"""PyTorch's earlier ways to make and cast a tensor, which many model files still use."""

from __future__ import annotations

import builtins
from typing import Any

from hangsafe._device import dtypes
from hangsafe._device.dtypes import DType
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor, array_from

_BY_NAME: dict[str, TensorType] = {}


class TensorType(builtins.type):
    """`FloatTensor` and its kin make CPU tensors, of sizes or of data, and tell them in `isinstance`."""

    dtype: DType

    def __call__(cls, first: Any = (), *rest: Any) -> Tensor:
        return Tensor(array_from(cls.dtype, first, *rest))

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype and not instance.is_cuda


def _named(name: str, dtype: DType) -> Any:
    return _BY_NAME.setdefault(name, TensorType(name, (), {"dtype": dtype}))


BoolTensor = _named("BoolTensor", dtypes.bool_)
ByteTensor = _named("ByteTensor", dtypes.uint8)
CharTensor = _named("CharTensor", dtypes.int8)
ShortTensor = _named("ShortTensor", dtypes.int16)
IntTensor = _named("IntTensor", dtypes.int32)
LongTensor = _named("LongTensor", dtypes.int64)
HalfTensor = _named("HalfTensor", dtypes.float16)
BFloat16Tensor = _named("BFloat16Tensor", dtypes.bfloat16)
FloatTensor = _named("FloatTensor", dtypes.float32)
DoubleTensor = _named("DoubleTensor", dtypes.float64)


@export("Tensor")
def type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Casts to a dtype, or to a type such as `FloatTensor` or its name. With no argument, gives that name."""
    if dtype is None:
        name = next(name for name, kind in _BY_NAME.items() if kind.dtype is self.dtype)
        return f"torch.cuda.{name}" if self.is_cuda else f"torch.{name}"
    if isinstance(dtype, str) and (kind := _BY_NAME.get(dtype.rpartition(".")[2])):
        return self.to(kind.dtype).cuda() if ".cuda." in dtype else self.to("cpu", kind.dtype)
    return self.to("cpu", dtype.dtype) if isinstance(dtype, TensorType) else self.to(dtype=dtype)


@export("Tensor")
def new(self: Tensor, first: Any = (), *rest: Any) -> Tensor:
    """Of this type and device, from sizes or data."""
    if rest or isinstance(first, int) or first.__class__.__name__ == "Size":
        return self.new_empty(first, *rest)
    return self.new_tensor(first)


def _rebound(self: Tensor, view: Tensor) -> Tensor:
    """Makes `self` the view of itself."""
    family = view._family
    if self._requires_grad and self.is_leaf:
        if view._requires_grad:
            raise RuntimeError("got a leaf that requires grad, which can be reshaped in place only under no_grad()")
        self._set_array(view._array)
    elif view is not self:
        self._set_array(view._array)
        self._set_history(view._node)
        if family is not None and family.root() is self:
            family.root = lambda: None
        self._family = family
    return self


@export("Tensor")
def unsqueeze_(self: Tensor, dim: int) -> Tensor:
    return _rebound(self, self.unsqueeze(dim))


@export("Tensor")
def squeeze_(self: Tensor, dim: Any = None) -> Tensor:
    return _rebound(self, self.squeeze(dim))


@export("Tensor")
def transpose_(self: Tensor, dim0: int, dim1: int) -> Tensor:
    return _rebound(self, self.transpose(dim0, dim1))


@export("Tensor")
def t_(self: Tensor) -> Tensor:
    return _rebound(self, self.t())
