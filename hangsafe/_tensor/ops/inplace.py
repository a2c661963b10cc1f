"""Ops that overwrite their first operand.

A tensor without history is really overwritten. One with history is rebound to the new value where nothing could tell
the difference, which saves a copy and lets the op fuse.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from hangsafe._base import capturing
from hangsafe._device import compute, dtypes, layout
from hangsafe._device.array import Array
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Scalar
from hangsafe._device.layout import Shape
from hangsafe._tensor import aliasing, mirrors, views
from hangsafe._tensor.graph import result
from hangsafe._tensor.modes import state
from hangsafe._tensor.ops import arguments, arithmetic, convert, creation
from hangsafe._tensor.ops.elementwise import Method, Operand, align, common_type, ranked
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

_thread = capturing.thread


def update(op: str, target: Tensor, function: Callable[..., Tensor], *others: Any, kernel: str | None = None) -> Tensor:
    """Gives `target` the value `function(target, *others)`. `kernel` names the same thing as one elementwise op."""
    if kernel is not None and target._pending is None and not target._requires_grad and _thread.step is None:
        # The short way, for a plain tensor of floats and a number or its like.
        x = target._array
        y: Any = others[0] if len(others) == 1 else None
        if isinstance(y, Tensor) and not y._requires_grad:
            y = y._array
            fits = y.dtype is x.dtype and y.shape == x.shape and y.backend is x.backend
        else:
            fits = type(y) is float or type(y) is int
        if fits and x.dtype.is_floating_point and x.storage.aliases is None:
            x.backend.map(kernel, (x, y), x.shape, x.dtype, x)
            return target
    if not needs_history(target, *others):
        if target._pending is not None and not target._requires_grad:
            target._become(_fitted(op, target, function(target, *others)))
            return target
        if kernel is not None and target.dtype.is_floating_point:
            _run_kernel(op, kernel, target, others)
        else:
            compute.write(writable(op, target), _fitted(op, target, function(target, *others))._array)
        mirrors.pass_on(target._array)
        return target

    if target._pending is not None or _can_rebind(op, target):
        target._become(_fitted(op, target, function(target, *others)))
        return target

    # The gradient may need the old value, so the op reads a copy that has the target's place in the graph.
    array = writable(op, target)
    old = Tensor(compute.copy(array))
    old._node, old._requires_grad = target._node, target._requires_grad
    new = _fitted(op, target, function(old, *[_apart(other, array) for other in others]))
    compute.write(array, new._array)
    aliasing.aliases_of(array.storage).pinned = True  # a captured graph may have its address
    family = target._family
    if family is not None and array.dtype.is_floating_point:
        views.record_write(family, array, new._node)
        mirrors.share_history(family)
    if family is None or not target._requires_grad:
        target._set_history(new._node)
    mirrors.pass_on(array, with_history=True)
    return target


def overwriting(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The in-place form of an op."""

    @functools.wraps(function)
    def method(self: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        def compute(old: Tensor, *values: Any) -> Tensor:
            return function(old, *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

        return update(name, self, compute, *args, *kwargs.values())

    first, *others = inspect.signature(function).parameters.values()
    vars(method)["__signature__"] = inspect.Signature([first.replace(name="self"), *others])
    method.__name__ = method.__qualname__ = name
    return method


def needs_history(*operands: object) -> bool:
    for operand in operands:
        if isinstance(operand, Tensor) and operand._requires_grad:
            return state.grad
    return False


def writable(op: str, target: Tensor, overlap_ok: bool = False) -> Array:
    array = target._array
    target._guard()
    if array.storage.aliases is not None:
        mirrors.check_writable(op, array)
        if not overlap_ok and any(
            step == 0 and size > 1 for size, step in zip(array.shape, array.strides, strict=True)
        ):
            raise RuntimeError(f"{op}: got an expanded tensor, whose elements share memory. Write to a .clone() of it.")
    return array


def _can_rebind(op: str, target: Tensor) -> bool:
    """Whether nothing could tell a write with history from a new tensor. Raises if it cannot be recorded."""
    if target._requires_grad and target._node is None:
        raise RuntimeError(f"{op}: got a leaf that requires grad, which can be modified in place only under no_grad()")
    storage = target._array.storage
    alone = target._node is not None and storage.var is None
    if storage.aliases is None:
        return alone
    mirrors.check_writable(op, target._array, with_history=True)
    others = [tensor for tensor in aliasing.tensors_on(storage) if tensor is not target]
    family, is_mirror = target._family, mirrors.mirror_of(target._array) is not None
    if family is not None:
        views.check_recordable(op, family)
        if is_mirror or any(copy() for copy in family.copies) or any(other._family is family for other in others):
            return False
        target._family = None
    return alone and not (others or is_mirror or storage.aliases.pinned or storage.on_overwrite)


def _apart(operand: object, array: Array) -> object:
    if isinstance(operand, Tensor) and operand._array.storage is array.storage:
        return convert.clone(operand)
    return operand


def _check_fits(op: str, target: Tensor, shape: Shape, dtype: DType) -> None:
    if shape != target.shape:
        raise ValueError(f"{op}: got a result of shape {shape}, expected the tensor's own shape {target.shape}")
    if common_type((2, target.dtype), (1, dtype)) is not target.dtype:
        raise TypeError(f"{op}: got a result of {dtype}, which a tensor of {target.dtype} cannot hold")


def _fitted(op: str, target: Tensor, value: Tensor) -> Tensor:
    like, own = value._pending or value._array, target._pending or target._array
    if like.backend is not own.backend:
        arguments.same_device(op, target._array, value._array)
    if like.shape == own.shape and like.dtype is own.dtype:
        return value
    _check_fits(op, target, like.shape, like.dtype)
    return convert.cast(value, own.dtype)


def _run_kernel(op: str, kernel: str, target: Tensor, others: tuple[Any, ...]) -> None:
    array = writable(op, target)
    inputs, values, shape, backend = align(op, (target, *others))
    for tensor in inputs:
        if tensor is not None:
            arguments.same_device(op, array, tensor._array)
            tensor._guard()
    dtype = common_type(*map(ranked, values))
    _check_fits(op, target, shape, dtype)
    backend.map(kernel, values, shape, dtype, array)


def _binary(op: str, kernel: str | None, function: Callable[..., Tensor]) -> Method:
    def method(self: Tensor, other: Operand) -> Tensor:
        return update(op, self, function, other, kernel=kernel)

    method.__name__ = method.__qualname__ = op
    return export("Tensor")(method)


mul_: Method = _binary("mul_", "mul", arithmetic.times)
div_: Method = _binary("div_", "div", arithmetic.over)
pow_: Method = _binary("pow_", "pow", arithmetic.power)
floor_divide_: Method = _binary("floor_divide_", "floor_divide", arithmetic.floor_over)
remainder_: Method = _binary("remainder_", "remainder", arithmetic.modulo)
bitwise_and_: Method = _binary("bitwise_and_", None, arithmetic.bit_and)
bitwise_or_: Method = _binary("bitwise_or_", None, arithmetic.bit_or)
bitwise_xor_: Method = _binary("bitwise_xor_", None, arithmetic.bit_xor)


@export("Tensor")
def add_(self: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    return update("add_", self, arithmetic.plus, arithmetic.scaled(other, alpha), kernel="add")


@export("Tensor")
def sub_(self: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    return update("sub_", self, arithmetic.minus, arithmetic.scaled(other, alpha), kernel="sub")


def assign(op: str, target: Tensor, value: Operand) -> Tensor:
    """Overwrites `target` with a number, or with a tensor of any type and device that broadcasts to it."""
    source: Array | Scalar
    if isinstance(value, Tensor):
        if not compute.broadcasts_to(value.shape, target.shape):
            raise ValueError(f"{op}: got shape {value.shape}, expected one that broadcasts to {target.shape}")
        value = convert.moved(value, target._array.backend, value.dtype)
        value._guard()
        source = value._array
    else:
        source = creation.fill_value(op, value, target.dtype)
    if not needs_history(target, value) or not target.dtype.is_floating_point:
        compute.write(writable(op, target, overlap_ok=not isinstance(value, Tensor)), source)
        mirrors.pass_on(target._array)
        return target

    def replace(old: Tensor, new: Operand) -> Tensor:
        like = old._array
        out = like.backend.empty(like.shape, like.dtype, layout.dense_like(like.shape, like.strides))
        compute.write(out, new._array if isinstance(new, Tensor) else source)
        return result(op, out, (old, new if isinstance(new, Tensor) else None), _replace_rule)

    return update(op, target, replace, value)


def _replace_rule(grad: Array, needs: list[bool]) -> tuple[Array | None, Array]:
    return compute.full(grad.backend, grad.shape, 0, grad.dtype) if needs[0] else None, grad


@export("Tensor")
def copy_(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    return assign("copy_", self, src)


@export("Tensor")
def fill_(self: Tensor, value: Operand) -> Tensor:
    return assign("fill_", self, value)


@export("Tensor")
def zero_(self: Tensor) -> Tensor:
    return assign("zero_", self, 0)


def _randomize(op: str, target: Tensor, kind: Any, scale: float, shift: float) -> Tensor:
    array = arguments.floating(op, target._array, "a tensor")
    if array.backend.type == "cpu":
        capturing.refuse(f"{op} on the CPU", "draw the numbers on the GPU")
    values = array.backend.random(kind, array.shape, dtypes.working(array.dtype))
    return assign(op, target, Tensor(compute.map("add", compute.map("mul", values, scale), shift)))


@export("Tensor")
def uniform_(self: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    if not a <= b:
        raise ValueError(f"uniform_: got bounds {a} and {b}, expected the lower one first")
    return _randomize("uniform_", self, "uniform", float(b - a), float(a))


@export("Tensor")
def normal_(self: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    if not std >= 0:
        raise ValueError(f"normal_: got std={std}, expected 0 or more")
    return _randomize("normal_", self, "normal", float(std), float(mean))
