"""Tensors that a module trains."""

from __future__ import annotations

from hangsafe._tensor.tensor import Tensor


class Parameter(Tensor):
    """A tensor that becomes one of a module's parameters when it is assigned to an attribute. Shares `data`."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter: got {type(data).__name__}, expected a tensor: wrap it in hs.tensor(...)")
        if requires_grad and not data.dtype.is_floating_point:
            raise TypeError(f"Parameter: got {data.dtype}, expected a floating-point type, or requires_grad=False")
        super().__init__(data.detach()._array, requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


def clear_gradient(parameter: Tensor, set_to_none: bool) -> None:
    if set_to_none:
        parameter.grad = None
    elif parameter.grad is not None:
        parameter.grad.detach().zero_()
