"""Light copies of a module for one pass, and copies of arrays between devices."""

from __future__ import annotations

import types
from typing import Any, cast

from hangsafe._base import trees
from hangsafe._device import compute
from hangsafe._device.array import Array
from hangsafe._device.interface import Backend
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops.convert import transfer
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import tables
from hangsafe.nn.module import Module
from hangsafe.nn.parameter import Parameter


def move(x: Array, backend: Backend) -> Array:
    """`x` itself if it is there already. Between GPUs the copy does not pass through this process's memory."""
    if x.backend is backend:
        return x
    if x.backend.type == backend.type == "cuda":
        from hangsafe._device.cuda import peer

        return peer.copy_to(cast(Any, x), cast(Any, backend))
    return transfer(x, backend, x.dtype)


def moved(value: Any, backend: Backend) -> Any:
    """A tensor on that device, with its history. Anything else stays as it is."""
    if not isinstance(value, Tensor) or (home := value._array.backend) is backend:
        return value
    return result("to", move(value._array, backend), (value,), lambda grad, needs: (move(grad, home),))


class Copy:
    """One replica's module. Its parameters are leaves of its own, which share memory where the device allows."""

    def __init__(self, module: Module, backend: Backend, is_first: bool) -> None:
        self.backend = backend
        self.leaves: list[tuple[Tensor, Tensor]] = []  # each original that needs a gradient, and what stands for it
        self._is_first = is_first  # only its updates to buffers last
        self._made: dict[int, Any] = {}
        self.module = self._module(module, type(module).__name__, is_root=True)

    def stand_in(self, original: Tensor) -> Tensor:
        if id(original) not in self._made:
            leaf = self._made[id(original)] = object.__new__(type(original))
            Tensor.__init__(leaf, move(original._array, self.backend))
            if original._requires_grad:
                leaf._requires_grad = True
                self.leaves.append((original, leaf))
        return self._made[id(original)]

    def _module(self, original: Module, path: str, is_root: bool = False) -> Module:
        if id(original) in self._made:
            return self._made[id(original)]
        copy = self._made[id(original)] = object.__new__(type(original))
        attributes = vars(copy)
        attributes.update(vars(original), _replica_of=(id(original), path))
        for name, child in original._modules.items():
            if child is not None:
                attributes[name] = self._module(child, name if is_root else f"{path}.{name}")
        for name, value in list(vars(original).items()):
            if isinstance(value, Tensor):
                attributes[name] = self._tensor(original, name, value)
            elif isinstance(value, types.MethodType) and value.__self__ is original:
                attributes[name] = types.MethodType(value.__func__, copy)
            elif type(value) in (list, tuple) and value and isinstance(value[0], Module):
                items, structure = trees.flatten(value)
                attributes[name] = trees.unflatten(structure, [self._made.get(id(item), item) for item in items])
        for table in tables.MEMBERS:
            attributes[table] = {name: attributes[name] for name in getattr(original, table)}
        return copy

    def _tensor(self, owner: Module, name: str, tensor: Tensor) -> Tensor:
        is_here = tensor._array.backend is self.backend
        if tensor._requires_grad:
            return self.stand_in(tensor)
        if name in owner._buffers and is_here and not self._is_first and owner._writes_buffers_in_replicas():
            if id(tensor) not in self._made:
                self._made[id(tensor)] = Tensor(compute.copy(tensor._array))
            return self._made[id(tensor)]
        # A plain attribute that `Module.to` has left on the CPU is meant to stay there.
        moves = name in owner._buffers or isinstance(tensor, Parameter) or tensor.is_cuda
        return self.stand_in(tensor) if moves and not is_here else tensor
