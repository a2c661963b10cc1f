"""Tensors that a module trains."""

from __future__ import annotations

from hangsafe._tensor.aliasing import note_shared
from hangsafe._tensor.tensor import Tensor


class Parameter(Tensor):
    """A tensor that becomes one of a module's parameters when it is assigned to an attribute. Shares `data`."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        data = Tensor() if data is None else data
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter: got {type(data).__name__}, expected a tensor: wrap it in hs.tensor(...)")
        if requires_grad and not data.dtype.is_floating_point:
            raise TypeError(f"Parameter: got {data.dtype}, expected a floating-point type, or requires_grad=False")
        super().__init__(data._array, requires_grad)
        note_shared(data, self)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that becomes one of a module's buffers when it is assigned to an attribute. Shares `data`."""

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        data = Tensor() if data is None else data
        super().__init__(data.detach()._array)
        note_shared(data, self)
        self.persistent = persistent


def clear_gradient(parameter: Tensor, set_to_none: bool) -> None:
    if set_to_none:
        parameter.grad = None
    elif parameter.grad is not None:
        parameter.grad.detach().zero_()
