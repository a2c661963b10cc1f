"""A module's tensor as a function of other parameters, computed each time that it is read."""

from __future__ import annotations

from typing import Any, TypeVar

import hangsafe as hs
from hangsafe._base.checks import keywords
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn.containers import ModuleDict, ModuleList
from hangsafe.nn.module import Module
from hangsafe.nn.parameter import Parameter

M = TypeVar("M", bound=Module)


class ParametrizationList(ModuleList):
    """Holds `original`, or `original0` and so on, and the modules that they go through."""

    def __init__(self, first: Module, original: Tensor) -> None:
        super().__init__([first])
        with hs.no_grad():
            values = getattr(first, "right_inverse", lambda value: value)(original)
        is_one, is_parameter = isinstance(values, Tensor), isinstance(original, Parameter)
        self._originals = ["original"] if is_one else [f"original{number}" for number in range(len(values))]
        if is_one:  # the same object, which an optimizer may hold
            original.data = values
        for name, value in zip(self._originals, [original] if is_one else values, strict=True):
            if is_parameter:
                setattr(self, name, value if is_one else Parameter(value, original.requires_grad))
            else:
                self.register_buffer(name, value)

    def forward(self) -> Tensor:
        values = [getattr(self, name) for name in self._originals]
        for module in self:
            values = [module(*values)]
        return values[0]

    def right_inverse(self, value: Any) -> None:
        with hs.no_grad():
            for module in reversed(list(self)):
                value = module.right_inverse(value)  # type: ignore[attr-defined]
            for name, part in zip(self._originals, [value] if isinstance(value, Tensor) else value, strict=True):
                getattr(self, name).copy_(part)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    table = module._modules.get("parametrizations") or ()
    return bool(table) if tensor_name is None else tensor_name in table


@keywords
def register_parametrization(module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False) -> M:
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        module._modules["parametrizations"][tensor_name].append(parametrization)
        return module
    is_buffer = tensor_name in module._buffers
    chain = ParametrizationList(
        parametrization, (module.get_buffer if is_buffer else module.get_parameter)(tensor_name)
    )
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
        module.__class__ = type(f"Parametrized{type(module).__name__}", (type(module),), {})
    module._modules["parametrizations"][tensor_name] = chain
    computed = property(
        lambda self: self.parametrizations[tensor_name](),
        lambda self, value: self.parametrizations[tensor_name].right_inverse(value),
    )
    setattr(type(module), tensor_name, computed)
    return module


@keywords
def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__} has no parametrization on {tensor_name!r}")
    table = module._modules["parametrizations"]
    chain = table.pop(tensor_name)
    tensor = getattr(chain, chain._originals[0])
    if leave_parametrized:
        with hs.no_grad():
            tensor.data = chain()
    elif len(chain._originals) > 1:
        raise ValueError(f"{tensor_name!r} is made of several tensors, so it cannot be left unparametrized")
    # A deep copy shares the class, so that is replaced and not changed.
    kind, base = type(module), type(module).__bases__[0]
    module.__class__ = type(kind.__name__, (base,), {name: vars(kind)[name] for name in table}) if table else base
    if not table:
        delattr(module, "parametrizations")
    (module.register_parameter if isinstance(tensor, Parameter) else module.register_buffer)(tensor_name, tensor)
    return module
