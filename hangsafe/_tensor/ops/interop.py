"""Tensors as Python numbers, NumPy arrays, DLPack capsules, text and pickles."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np

from hangsafe._device import backends, compute, dtypes, layout
from hangsafe._tensor.aliasing import aliases_of
from hangsafe._tensor.ops import convert
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED = 1, 2, 3
_PICKLE_VERSION = 1


def _values(tensor: Tensor, what: str) -> np.ndarray[Any, Any]:
    x = tensor._array
    return x.backend.to_host(x, what)


@export("Tensor")
def numpy(self: Tensor) -> np.ndarray[Any, Any]:
    """A copy, from any device. bfloat16 becomes float32."""
    return _values(self, ".numpy()")


def as_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
    if copy is False:
        raise ValueError("asarray: a hangsafe tensor is always copied. Share its memory with np.from_dlpack().")
    return np.asarray(_values(self, "conversion to a NumPy array"), dtype)


@export("Tensor")
def tolist(self: Tensor) -> Any:
    return _values(self, ".tolist()").tolist()


def only_value(tensor: Tensor, what: str) -> Any:
    if math.prod(tensor.shape) != 1:
        raise ValueError(f"{what}: got a tensor of shape {tensor.shape}, expected one element")
    return _values(tensor, what).item()


@export("Tensor")
def item(self: Tensor) -> Any:
    return only_value(self, ".item()")


def as_index(self: Tensor) -> int:
    if self.dtype.is_floating_point or math.prod(self.shape) != 1:
        raise TypeError(f"index: got {self._describe()}, expected one integer")
    return int(only_value(self, "use of a tensor as an integer"))


def formatted(self: Tensor, spec: str) -> str:
    return format(only_value(self, "format()"), spec) if spec or not self.shape else str(self)


def text(self: Tensor) -> str:
    values = _values(self, "printing a tensor")
    parts = [np.array2string(values, precision=4, separator=", ", prefix="tensor(")]
    if values.size == 0 and values.ndim != 1:
        parts.append(f"size={self.shape}")
    if self.is_cuda:
        parts.append(f"device='{self.device}'")
    if self.dtype not in (dtypes.float32, dtypes.int64, dtypes.bool_):
        parts.append(f"dtype={self.dtype}")
    if self._node is not None:
        parts.append(f"grad_fn={self._node}")
    elif self._requires_grad:
        parts.append("requires_grad=True")
    return f"tensor({', '.join(parts)})"


def dlpack_device(self: Tensor) -> tuple[int, int]:
    return (_DLPACK_CUDA, self.device.index or 0) if self.is_cuda else (_DLPACK_CPU, 0)


def to_dlpack(
    self: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    if self._requires_grad:
        raise BufferError("__dlpack__: got a tensor that requires grad. Export its .detach() instead.")
    if dl_device is not None and tuple(dl_device) != dlpack_device(self):
        raise BufferError(f"__dlpack__: cannot export a tensor on {self.device} to another device. Move it with .to().")
    x = compute.copy(self._array) if copy else self._array
    aliases_of(x.storage).pinned = True
    if x.storage.on_overwrite is not None:
        x.storage.on_overwrite()  # the other library may write without telling us
    return x.backend.to_dlpack(x, stream)


@export("hs")
def from_dlpack(ext_tensor: Any) -> Tensor:
    """Shares memory with a NumPy, CuPy or PyTorch array."""
    if isinstance(ext_tensor, Tensor):
        return convert.detach(ext_tensor)
    if not hasattr(ext_tensor, "__dlpack_device__"):
        raise TypeError(f"from_dlpack: got {type(ext_tensor).__name__}, expected an array that has __dlpack__")
    kind, index = ext_tensor.__dlpack_device__()
    if kind not in (_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED):
        raise ValueError(f"from_dlpack: got DLPack device type {int(kind)}, expected CPU or CUDA memory")
    x = backends.get(index if kind == _DLPACK_CUDA else None).from_dlpack(ext_tensor)
    aliases_of(x.storage).pinned = True
    return Tensor(x)


def _own_attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that a user or a subclass has added."""
    return {name: value for name, value in vars(tensor).items() if name not in vars(Tensor)}


def deep_copy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if self.grad_fn is not None:
        raise RuntimeError("deepcopy: got a tensor with history, expected a leaf. Use .detach().clone() instead.")
    x = self._array
    twin = memo[id(self)] = Tensor.__new__(type(self))
    Tensor.__init__(twin, compute.copy(x, layout.dense_like(x.shape, x.strides)), self._requires_grad)
    twin._grad = copy.deepcopy(self._grad, memo)
    vars(twin).update(copy.deepcopy(_own_attributes(self), memo))
    return twin


def reduce(self: Tensor) -> tuple[Any, ...]:
    order = layout.axis_order(self._array.strides)
    values = _values(self, "pickling a tensor").transpose(order).copy()
    fields = (type(self), values, order, self.dtype.name, str(self.device), self._requires_grad)
    return rebuild, (_PICKLE_VERSION, *fields), _own_attributes(self) or None


def rebuild(version: int, *fields: Any) -> Tensor:
    """Pickles name this function, so it keeps its name and module."""
    if version != _PICKLE_VERSION:
        raise ValueError(f"unpickling: got a tensor in format {version}, expected {_PICKLE_VERSION}. Upgrade hangsafe.")
    cls, values, order, dtype, device, requires_grad = fields
    x = backends.get(device).from_host(values.transpose(np.argsort(order)), dtypes.by_name(dtype))
    tensor = Tensor.__new__(cls)
    Tensor.__init__(tensor, x, requires_grad)
    return tensor
