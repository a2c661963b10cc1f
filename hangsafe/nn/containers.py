"""Modules that hold other modules, or parameters."""

from __future__ import annotations

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, TypeVar

from hangsafe._base.capturing import thread
from hangsafe._base.checks import keywords
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import tables
from hangsafe.nn.module import Module
from hangsafe.nn.parameter import Parameter

L = TypeVar("L", bound="_Ordered")


def _entries(container: Module, table: str = "_modules") -> dict[str, Any]:
    # A step may index a container that belongs to no module that it calls.
    if thread.step is not None:
        tables.declare(container, thread.step)
    return getattr(container, table)


def _key(container: Module, index: int, table: str = "_modules") -> str:
    names = list(_entries(container, table))
    if not -len(names) <= operator.index(index) < len(names):
        raise IndexError(f"{type(container).__name__}: index {index} is out of range for {len(names)} {table[1:]}")
    return names[index]


def _checked(container: Module, module: Any) -> Any:
    if module is not None and not isinstance(module, Module):
        got = f"the class {module.__name__}" if isinstance(module, type) else type(module).__name__
        raise TypeError(f"{type(container).__name__}: got {got}, expected a Module object")
    return module


def _append(container: Module, modules: Iterable[Module]) -> None:
    for module in [_checked(container, module) for module in modules]:
        number = len(container._modules)
        while str(number) in container._modules:  # a slice keeps the names that its modules had
            number += 1
        container.add_module(str(number), module)


def _renumber(container: Module, modules: list[Module]) -> None:
    container._modules = {str(number): _checked(container, module) for number, module in enumerate(modules)}


class _Ordered(Module):
    def __len__(self) -> int:
        return len(_entries(self))

    def __iter__(self) -> Iterator[Module]:
        return iter(_entries(self).values())

    def __setitem__(self, index: int, module: Module) -> None:
        setattr(self, _key(self, index), _checked(self, module))

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        _renumber(self, modules)

    def __iadd__(self: L, modules: Iterable[Module]) -> L:
        return self.extend(modules)

    def append(self: L, module: Module) -> L:
        _append(self, [module])
        return self

    def extend(self: L, modules: Iterable[Module]) -> L:
        _append(self, modules)
        return self

    def insert(self: L, index: int, module: Module) -> L:
        modules = list(self)
        modules.insert(index, module)
        _renumber(self, modules)
        return self

    def pop(self, index: int = -1) -> Module:
        module = self._modules[_key(self, index)]
        del self[index]
        return module


class Sequential(_Ordered):
    """Calls its modules in order. Takes them as arguments, or as one dict by name."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            _append(self, modules)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(_entries(self).items())[index]))
        return self._modules[_key(self, index)]

    def __add__(self, other: Sequential) -> Sequential:
        return Sequential(*self, *other)

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            if module is not None:
                input = module(input)
        return input


class ModuleList(_Ordered):
    """A list whose modules are submodules."""

    @keywords
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        if modules is not None:
            _append(self, modules)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return ModuleList(list(self)[index])
        return self._modules[_key(self, index)]

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])


class _Keyed(Module):
    """A dict over one of the module's tables."""

    _holds: str

    def __len__(self) -> int:
        return len(_entries(self, self._holds))

    def __getitem__(self, key: str) -> Any:
        return _entries(self, self._holds)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        raise NotImplementedError

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(_entries(self, self._holds))

    def __contains__(self, key: str) -> bool:
        return key in _entries(self, self._holds)

    def keys(self) -> KeysView[str]:
        return _entries(self, self._holds).keys()

    def values(self) -> ValuesView[Any]:
        return _entries(self, self._holds).values()

    def items(self) -> ItemsView[str, Any]:
        return _entries(self, self._holds).items()

    def pop(self, key: str) -> Any:
        value = _entries(self, self._holds)[key]
        delattr(self, key)
        return value

    def clear(self) -> None:
        for key in list(self):
            delattr(self, key)


class ModuleDict(_Keyed):
    """A dict whose modules are submodules."""

    _holds = "_modules"

    @keywords
    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        if modules is not None:
            self.update(modules)

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for key, module in dict(modules).items():
            self.add_module(key, module)


def _as_parameter(value: Any) -> Any:
    return Parameter(value) if isinstance(value, Tensor) and not isinstance(value, Parameter) else value


class ParameterDict(_Keyed):
    """A dict whose tensors are parameters."""

    _holds = "_parameters"

    @keywords
    def __init__(self, parameters: Any = None) -> None:
        if parameters is not None:
            self.update(parameters)

    def __setitem__(self, key: str, value: Tensor) -> None:
        self.register_parameter(key, _as_parameter(value))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def update(self, parameters: Any) -> None:
        # PyTorch sorts the keys of a plain dict, and an optimizer's saved state goes by that order.
        entries = dict(parameters)
        for key in sorted(entries) if type(parameters) is dict else entries:
            self[key] = entries[key]


class ParameterList(Module):
    """A list whose tensors are parameters."""

    @keywords
    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        if values is not None:
            self.extend(values)

    def __len__(self) -> int:
        return len(_entries(self, "_parameters"))

    def __iter__(self) -> Iterator[Parameter]:
        return iter(_entries(self, "_parameters").values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return ParameterList(list(self)[index])
        return self._parameters[_key(self, index, "_parameters")]

    def __setitem__(self, index: int, value: Tensor) -> None:
        self.register_parameter(_key(self, index, "_parameters"), _as_parameter(value))

    def __iadd__(self, values: Iterable[Tensor]) -> ParameterList:
        return self.extend(values)

    def append(self, value: Tensor) -> ParameterList:
        self.register_parameter(str(len(self)), _as_parameter(value))
        return self

    def extend(self, values: Iterable[Tensor]) -> ParameterList:
        for value in list(values):
            self.append(value)
        return self
