"""Reverse-mode differentiation."""

from __future__ import annotations

from collections.abc import Sequence

from hangsafe._base.checks import keywords
from hangsafe._tensor import backward as _passes
from hangsafe._tensor.modes import enable_grad, inference_mode, no_grad, set_grad_enabled
from hangsafe._tensor.ops.gradients import Tensors, first_order, listed, run_backward
from hangsafe._tensor.tensor import Tensor
from hangsafe.autograd import function
from hangsafe.autograd.function import Function

__all__ = [
    "Function",
    "Variable",
    "backward",
    "function",
    "grad",
    "enable_grad",
    "inference_mode",
    "no_grad",
    "set_grad_enabled",
]

_Gradients = Tensor | Sequence[Tensor | None] | None


def _given(outputs: Sequence[Tensor], gradients: _Gradients) -> list[Tensor | None]:
    return [None] * len(outputs) if gradients is None else listed(gradients)


@keywords
def backward(
    tensors: Tensors,
    grad_tensors: _Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """`Tensor.backward` from several tensors, in one pass."""
    first_order("backward", create_graph)
    outputs = listed(tensors)
    run_backward(outputs, _given(outputs, grad_tensors), bool(retain_graph), inputs)


@keywords
def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: _Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradient of each of `inputs`, with no change to any leaf's `.grad`."""
    first_order("grad", create_graph)
    outputs, inputs = listed(outputs), listed(inputs)
    seeds = _passes.seeds_for("grad", outputs, _given(outputs, grad_outputs))
    found = _passes.gradients(seeds, [_passes.edge_of("grad", tensor) for tensor in inputs], bool(retain_graph))
    results: list[Tensor | None] = []
    for position, (tensor, array) in enumerate(zip(inputs, found, strict=True)):
        if array is not None:
            results.append(Tensor(_passes.private(array)))
        elif allow_unused or materialize_grads:
            results.append(tensor.new_zeros(tensor.shape) if materialize_grads else None)
        else:
            raise RuntimeError(f"grad: the outputs do not depend on input {position}. Pass allow_unused=True for None.")
    return tuple(results)


class _VariableType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)

    def __call__(cls, data: Tensor, requires_grad: bool = False) -> Tensor:
        return data.detach().requires_grad_(requires_grad)


class Variable(metaclass=_VariableType):
    """PyTorch's old name for a tensor. `Variable(x)` is `x.detach()`."""
