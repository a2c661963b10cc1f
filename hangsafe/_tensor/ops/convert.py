"""Copies and casts, and moves between devices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hangsafe._base.checks import unknown_keyword
from hangsafe._device import backends, compute, dtypes, layout
from hangsafe._device.array import Array
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Backend
from hangsafe._device.layout import Shape
from hangsafe._tensor.aliasing import note_shared
from hangsafe._tensor.graph import pass_through, result
from hangsafe._tensor.ops import arguments
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


class MemoryFormat:
    """An order of a tensor's axes in memory."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"hangsafe.{self._name}"


contiguous_format = MemoryFormat("contiguous_format")
channels_last = MemoryFormat("channels_last")
preserve_format = MemoryFormat("preserve_format")


def strides_for(op: str, memory_format: object, x: Array) -> Shape:
    if memory_format is preserve_format:
        return layout.dense_like(x.shape, x.strides)
    if memory_format is contiguous_format:
        return layout.row_major(x.shape)
    if memory_format is not channels_last:
        raise TypeError(f"{op}: got memory_format={memory_format!r}, expected one such as hs.channels_last")
    if len(x.shape) != 4:
        raise ValueError(f"{op}: got shape {x.shape}, expected 4 dimensions for channels_last")
    return layout.channels_last(x.shape)


def transfer(x: Array, backend: Backend, dtype: DType) -> Array:
    """`x` itself if nothing changes."""
    if x.backend is not backend:
        x = backend.from_host(x.backend.to_host(x, ".to()"), x.dtype)
    return compute.cast(x, dtype)


def cast(input: Tensor, dtype: DType) -> Tensor:
    if input.dtype is dtype:
        return input
    return result("to", compute.cast(input._array, dtype), (input,), pass_through)


def moved(input: Tensor, backend: Backend, dtype: DType) -> Tensor:
    home = (input._pending or input._array).backend
    if home is backend:
        return cast(input, dtype)
    out = transfer(input._array, backend, dtype)
    return result("to", out, (input,), lambda grad, needs: (transfer(grad, home, grad.dtype),))


_TO_KEYWORDS = ("device", "dtype", "non_blocking", "copy", "memory_format")


def parse_to(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Backend | None, DType | None]:
    for name in kwargs:
        if name not in _TO_KEYWORDS:
            raise unknown_keyword("to", name, _TO_KEYWORDS)
    device, dtype = kwargs.get("device"), kwargs.get("dtype")
    for arg in args:
        if isinstance(arg, Tensor):
            device, dtype = arg.device, arg.dtype
        elif isinstance(arg, DType):
            dtype = arg
        elif isinstance(arg, str | int | backends.device) and not isinstance(arg, bool):
            device = arg
        elif arg is not None and not isinstance(arg, bool):
            raise TypeError(f"to: got {arg!r}, expected a device, a hangsafe dtype or a tensor")
    backend = None if device is None else backends.get(device)
    return backend, None if dtype is None else arguments.element_type("to", dtype, dtypes.float32)


@export("Tensor")
def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Takes a device, a dtype, both, or a tensor to match. Gives `self` if nothing changes, unless `copy`."""
    backend, dtype = parse_to(args, kwargs)
    out = moved(self, backend or (self._pending or self._array).backend, dtype or self.dtype)
    memory_format = kwargs.get("memory_format") or preserve_format
    if memory_format is not preserve_format:
        out = contiguous(out, memory_format)
    return clone(out) if out is self and kwargs.get("copy") else out


@export("Tensor")
def cpu(self: Tensor) -> Tensor:
    return moved(self, backends.get("cpu"), self.dtype)


@export("Tensor")
def cuda(self: Tensor, device: backends.DeviceLike = None, non_blocking: bool = False) -> Tensor:
    if device is None and self.is_cuda:
        return self
    if device is not None and backends.device(device).type != "cuda":
        raise ValueError(f"cuda: got device {device}, expected a GPU")
    return moved(self, backends.get("cuda" if device is None else device), self.dtype)


@export("Tensor")
def type_as(self: Tensor, other: Tensor) -> Tensor:
    return to(self, other.device, other.dtype)


def caster(dtype: DType) -> Callable[..., Tensor]:
    def method(self: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
        return cast(self, dtype) if memory_format is preserve_format else contiguous(cast(self, dtype), memory_format)

    return method


@export
def clone(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    x = input._array
    return result("clone", compute.copy(x, strides_for("clone", memory_format, x)), (input,), pass_through)


@export("Tensor")
def is_contiguous(self: Tensor, memory_format: MemoryFormat = contiguous_format) -> bool:
    x = self._array
    if memory_format is channels_last and len(x.shape) != 4:
        return False
    return 0 in x.shape or layout.same_layout(x.shape, x.strides, strides_for("contiguous", memory_format, x))


@export("Tensor")
def contiguous(self: Tensor, memory_format: MemoryFormat = contiguous_format) -> Tensor:
    return self if is_contiguous(self, memory_format) else clone(self, memory_format=memory_format)


@export
def detach(input: Tensor) -> Tensor:
    """The same memory, without history."""
    return note_shared(input, result("detach", input._array, (input,)))


def set_data(self: Tensor, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"data: got {type(value).__name__}, expected a hangsafe Tensor")
    if self._requires_grad:
        arguments.floating("data", value._array, "a value")
    self._set_array(value._array)
    note_shared(value, self)
