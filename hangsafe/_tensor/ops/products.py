"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hangsafe._device import compute
from hangsafe._device.array import Array
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape
from hangsafe._tensor import autocasting
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import arguments
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


def _operands(op: str, first: Tensor, second: Tensor) -> tuple[Array, Array]:
    a, b = arguments.floating(op, first._array), arguments.floating(op, second._array)
    arguments.same_device(op, a, b)
    dtype = autocasting.lowered(a)
    if autocasting.lowered(b) is not dtype:
        raise TypeError(f"{op}: got tensors of {a.dtype} and {b.dtype}, expected one type. Convert one with .to().")
    return compute.cast(a, dtype), compute.cast(b, dtype)


def _rows(x: Array) -> Array:
    return compute.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _product(a: Array, b: Array, batch: Shape) -> Array:
    return a.backend.matmul(compute.expand(a, batch + a.shape[-2:]), compute.expand(b, batch + b.shape[-2:]))


@export
def matmul(input: Tensor, other: Tensor) -> Tensor:
    a, b = _operands("matmul", input, other)
    left, right = a.shape, b.shape
    batch = compute.broadcast(left[:-2], right[:-2])
    if not left or not right or left[-1] != right[-2:][0] or batch is None:
        raise ValueError(f"matmul: got shapes {left} and {right}, expected (..., m, k) and (..., k, n)")
    shape = batch + left[-2:-1] + (right[-1:] if len(right) > 1 else ())
    if len(right) == 1:
        b = compute.reshape(b, (*right, 1))
    if len(right) <= 2 or len(left) == 1:
        a = _rows(a)  # one large product in place of a batch of small ones
        batch = right[:-2]
    out = _product(a, b, batch)
    a_shape, b_shape, out_shape = a.shape, b.shape, out.shape

    def rule(grad: Array, needs: Sequence[bool], a: Any, b: Any) -> list[Array | None]:
        grad = compute.reshape(grad, out_shape)
        grads: list[Array | None] = [None, None]
        if needs[0]:
            total = compute.sum_to(_product(grad, compute.transpose(b), batch), a_shape, grad.dtype)
            grads[0] = compute.reshape(total, left)
        if needs[1]:
            total = compute.sum_to(_product(compute.transpose(a), grad, batch), b_shape, grad.dtype)
            grads[1] = compute.reshape(total, right)
        return grads

    saved = (a if other._requires_grad else None, b if input._requires_grad else None)
    return result("matmul", compute.reshape(out, shape), (input, other), rule, saved)


@export("F")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, w = _operands("linear", input, weight)
    if len(w.shape) != 2:
        raise ValueError(f"linear: got a weight of shape {w.shape}, expected (out_features, in_features)")
    if x.shape[-1:] != w.shape[1:]:
        raise ValueError(f"linear: got input of shape {x.shape}, expected {w.shape[1]} features in the last dimension")
    backend, before, rows = x.backend, x.shape, _rows(x)
    b = None if bias is None else checked_bias("linear", bias._array, x, w.shape[0])
    out = backend.matmul(rows, compute.transpose(w), b)

    def rule(grad: Array, needs: Sequence[bool], rows: Any, w: Any) -> tuple[Array | None, ...]:
        flat = _rows(grad)
        # This comes first, so that the kernel which makes the gradient for the products can sum it on the way.
        grad_b = compute.sum_to(flat, flat.shape[1:], bias_type) if needs[2] else None
        return (
            compute.reshape(backend.matmul(flat, w), before) if needs[0] else None,
            _weight_gradient(flat, rows, is_transposed, weight_type) if needs[1] else None,
            grad_b,
        )

    bias_type, weight_type, is_transposed = (b or x).dtype, weight.dtype, w.strides[0] < w.strides[1]
    saved = (rows if weight._requires_grad else None, w if input._requires_grad else None)
    return result("linear", compute.reshape(out, (*before[:-1], w.shape[0])), (input, weight, bias), rule, saved)


def _weight_gradient(grad: Array, rows: Array, is_transposed: bool, dtype: DType) -> Array:
    """In the weight's own layout, which saves a copy."""
    if is_transposed:
        return compute.transpose(grad.backend.matmul(compute.transpose(rows), grad, None, dtype))
    return grad.backend.matmul(compute.transpose(grad), rows, None, dtype)


def checked_bias(op: str, bias: Array, x: Array, size: int) -> Array:
    arguments.same_device(op, x, bias)
    if bias.shape != (size,):
        raise ValueError(f"{op}: got a bias of shape {bias.shape}, expected {(size,)}")
    if autocasting.lowered(bias) is not x.dtype:
        raise TypeError(f"{op}: got a bias of {bias.dtype}, expected the input's {x.dtype}")
    return bias
