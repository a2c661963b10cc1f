"""Modules that hold other modules."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, TypeVar

from hangsafe._base.capturing import thread
from hangsafe._base.checks import keywords
from hangsafe.nn.module import Module

L = TypeVar("L", bound="_Ordered")


class _Container(Module):
    def _items(self) -> Mapping[str, Module]:
        # A step may index a container that belongs to no module that it calls.
        if thread.step is not None:
            self._declare(thread.step)
        return self._modules

    def __len__(self) -> int:
        return len(self._items())


class _Ordered(_Container):
    def _name(self, index: int) -> str:
        names = list(self._items())
        if not -len(names) <= index < len(names):
            raise IndexError(f"{type(self).__name__}: index {index} is out of range for {len(names)} modules")
        return names[index]

    def _renumber(self, modules: list[Module]) -> None:
        for module in modules:
            self._check(module)
        for name in self._modules:
            delattr(self, name)
        self.extend(modules)

    def _check(self, module: object) -> None:
        if not isinstance(module, Module):
            got = f"the class {module.__name__}" if isinstance(module, type) else type(module).__name__
            raise TypeError(f"{type(self).__name__}: got {got}, expected a Module object")

    def __iter__(self) -> Iterator[Module]:
        return iter(self._items().values())

    def __setitem__(self, index: int, module: Module) -> None:
        self._check(module)
        setattr(self, self._name(index), module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def __iadd__(self: L, modules: Iterable[Module]) -> L:
        return self.extend(modules)

    def append(self: L, module: Module) -> L:
        self._check(module)
        number = len(self._modules)
        while str(number) in self._modules:  # a slice keeps the names that its modules had
            number += 1
        self.add_module(str(number), module)
        return self

    def extend(self: L, modules: Iterable[Module]) -> L:
        for module in list(modules):
            self.append(module)
        return self

    def insert(self, index: int, module: Module) -> None:
        modules = list(self)
        modules.insert(index, module)
        self._renumber(modules)

    def pop(self, index: int = -1) -> Module:
        module = self._modules[self._name(index)]
        del self[index]
        return module


class Sequential(_Ordered):
    """Calls its modules in order. Takes them as arguments, or as one dict by name."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._items().items())[index]))
        return self._modules[self._name(index)]

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            input = module(input)
        return input


class ModuleList(_Ordered):
    """A list whose modules are submodules."""

    @keywords
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        if modules is not None:
            self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return ModuleList(list(self)[index])
        return self._modules[self._name(index)]


class ModuleDict(_Container):
    """A dict whose modules are submodules."""

    @keywords
    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        if modules is not None:
            self.update(modules)

    def __getitem__(self, key: str) -> Any:
        return self._items()[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __contains__(self, key: str) -> bool:
        return key in self._items()

    def keys(self) -> KeysView[str]:
        return self._items().keys()

    def values(self) -> ValuesView[Module]:
        return self._items().values()

    def items(self) -> ItemsView[str, Module]:
        return self._items().items()

    def pop(self, key: str) -> Module:
        module = self._modules[key]
        delattr(self, key)
        return module

    def clear(self) -> None:
        for key in self._modules:
            delattr(self, key)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for key, module in dict(modules).items():
            self.add_module(key, module)
