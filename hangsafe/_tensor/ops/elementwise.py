"""What all elementwise ops share: broadcasting, type promotion and recording."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from hangsafe._base import capturing
from hangsafe._device import compute, dtypes
from hangsafe._device.array import Array
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Backend, Scalar
from hangsafe._device.layout import Shape
from hangsafe._tensor.graph import Node, edges_of, result
from hangsafe._tensor.ops import arguments, convert
from hangsafe._tensor.tensor import Tensor

Operand = Tensor | Scalar
Derivative = Callable[..., Any]
Unary = Callable[[Tensor], Tensor]
Binary = Callable[[Operand, Operand], Tensor]
Method = Callable[[Tensor, Operand], Tensor]
_SCALAR_TYPES = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float32}


def _category(dtype: DType) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype is dtypes.bool_ else 1


@lru_cache(maxsize=1024)
def common_type(*operands: tuple[int, DType]) -> DType:
    """PyTorch's promotion over (rank, type) pairs. A lower rank counts only if it is of a higher kind."""
    found = None
    for rank in (2, 1, 0):
        types = [dtype for each, dtype in operands if each == rank]
        if types:
            joined = types[0]
            for dtype in types[1:]:
                joined = dtypes.promote(joined, dtype)
            if found is None or _category(joined) > _category(found):
                found = joined
    assert found is not None
    return found


def ranked(value: Array | Scalar) -> tuple[int, DType]:
    """Tensors with dimensions outrank 0-d tensors, which outrank numbers."""
    if isinstance(value, int | float):
        return 0, _SCALAR_TYPES.get(type(value), dtypes.int64 if isinstance(value, int) else dtypes.float32)
    return 2 if value.shape else 1, value.dtype


def align(op: str, operands: Sequence[Any]) -> tuple[list[Tensor | None], list[Any], Shape, Backend]:
    """The operands as tensors (None for a number), and as arrays or numbers; their common shape and back end."""
    tensors = [each if isinstance(each, Tensor) else None for each in operands]
    arrays = [tensor._array for tensor in tensors if tensor is not None]
    if not arrays:
        raise TypeError(f"{op}: got {type(operands[0]).__name__}, expected a hangsafe Tensor")
    lead = arrays[0]
    if any(array.backend is not lead.backend for array in arrays):
        lead = next(array for array in arrays if array.backend.type != "cpu")
        tensors = [None if tensor is None else _beside(op, tensor, lead) for tensor in tensors]
    values = [
        arguments.scalar(op, operand) if tensor is None else tensor._array
        for tensor, operand in zip(tensors, operands, strict=True)
    ]
    shape = compute.broadcast(*[array.shape for array in arrays])
    if shape is None:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise ValueError(f"{op}: got shapes {shapes}, expected sizes that are equal or 1, counted from the right")
    return tensors, values, shape, lead.backend


def _beside(op: str, tensor: Tensor, lead: Array) -> Tensor:
    """A 0-d CPU tensor may join GPU tensors, like a number."""
    array = tensor._array
    if array.backend.type == "cpu" and not array.shape:
        capturing.refuse(f"{op} of a CPU tensor and a GPU tensor", "keep the scalar on the GPU, or use a number")
        return convert.moved(tensor, lead.backend, array.dtype)
    arguments.same_device(op, lead, array)
    return tensor


def binary(op: str, kinds: str = "bif", rule: Derivative | None = None, saves: Sequence[str] = ("", "")) -> Binary:
    """Makes an op of two operands.

    `kinds` are those it computes in: b(ool), i(nteger), f(loat). With "f" alone, others become float32.
    `rule(grad, needs, a, b)` gets only the operands that `saves` names for the gradients which are needed.
    """
    direct = frozenset(dtype for dtype in dtypes.ALL if "bif"[_category(dtype)] in kinds)
    floats = frozenset(dtype for dtype in direct if dtype.is_floating_point)
    saves_any = any(saves)

    def general(a: Any, b: Any) -> tuple[Sequence[Tensor | None], Sequence[Any], Array]:
        inputs, values, shape, backend = align(op, (a, b))
        dtype = common_type(ranked(values[0]), ranked(values[1]))
        if dtype not in direct:
            if kinds != "f":
                expected = "numbers" if "f" in kinds else "integers or bools"
                raise TypeError(f"{op}: got tensors of {dtype}, expected {expected}")
            dtype = dtypes.float32
        return inputs, values, backend.map(op, values, shape, dtype)

    def apply(a: Any, b: Any) -> Tensor:
        array: Array | None = None
        inputs: Sequence[Tensor | None]
        values: Sequence[Any]
        if isinstance(a, Tensor):
            x = a._array
            dtype = x.dtype
            if isinstance(b, Tensor):
                y = b._array
                if dtype is y.dtype and x.shape == y.shape and x.backend is y.backend and dtype in direct:
                    inputs, values = (a, b), (x, y)
                    array = x.backend.map(op, values, x.shape, dtype)
            elif (type(b) is float or type(b) is int) and dtype in floats:
                inputs, values = (a, None), (x, b)
                array = x.backend.map(op, values, x.shape, dtype)
        if array is None:
            inputs, values, array = general(a, b)
        out = Tensor(array)
        edges = edges_of(inputs)
        if edges is not None and rule is not None and array.dtype.is_floating_point:
            saved = _needed(values, edges, saves) if saves_any else ()
            out._node = Node(op, array, edges, rule, saved)
            out._requires_grad = True
        return out

    return apply


def _needed(values: Sequence[Any], edges: Sequence[Any], saves: Sequence[str]) -> Sequence[Any]:
    names = "".join(names for names, edge in zip(saves, edges, strict=True) if edge is not None)
    return values[0] if "a" in names else None, values[1] if "b" in names else None


def unary(
    op: str,
    input: Tensor,
    derivative: Derivative | None,
    saves: str = "input",
    to_float: bool = True,
    constants: Sequence[Scalar] = (),
) -> Tensor:
    """`derivative(grad, saved, *constants)` gets the "input" or the "output", as `saves` says; or nothing for ""."""
    x = input._array
    dtype = dtypes.float32 if to_float and not x.dtype.is_floating_point else x.dtype
    out = x.backend.map(op, (x, *constants), x.shape, dtype)
    if derivative is None or not input._requires_grad:
        return result(op, out, (input,))
    saved = (x,) if saves == "input" else (out,) if saves == "output" else ()
    return result(op, out, (input,), lambda grad, needs, *kept: (derivative(grad, *kept, *constants),), saved)
