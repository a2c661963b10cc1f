"""Which tensors share memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from hangsafe._device.array import Storage
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from hangsafe._tensor.graph import Node
    from hangsafe._tensor.mirrors import Mirror
    from hangsafe._tensor.tensor import Tensor


class Aliases:
    """The tensors on one storage. That a storage has this at all means that it may be reached by several routes."""

    _tensors: dict[int, weakref.ref[Tensor]] | None = None
    _prune_at = 8
    pinned = False  # something that is not a tensor knows the address, so writes must really go there
    first: tuple[Shape, Shape] | None = None  # the shape and strides that the storage was made with
    mirror: Mirror | None = None  # set if the storage is a copy that stands for a view

    def add(self, tensor: Tensor) -> None:
        if self.first is None:
            self.first = tensor._array.shape, tensor._array.strides
        tensors = self._tensors or vars(self).setdefault("_tensors", {})
        tensors[id(tensor)] = weakref.ref(tensor)
        if len(tensors) > self._prune_at:
            for key, ref in tensors.copy().items():
                if ref() is None:
                    tensors.pop(key, None)
            self._prune_at = 2 * len(tensors) + 8


class Family:
    """A root tensor and its views. It outlives the root, so that the views can go on sharing a history."""

    __slots__ = ("root", "array", "node", "is_sealed", "copies", "source", "__weakref__")

    def __init__(self, root: Tensor) -> None:
        self.root: Callable[[], Tensor | None] = weakref.ref(root)
        self.array = root._array
        self.node: Node | None = None  # the root's, as of the last view or write that had a history
        self.is_sealed = False  # a member has a backward of its own, which a write would lose
        self.copies: list[weakref.ref[Mirror]] = []
        self.source: Tensor | None = None  # kept alive for a root that is a copy of it

    def members(self) -> list[Tensor]:
        return [tensor for tensor in tensors_on(self.array.storage) if tensor._family is self]


def family_of(tensor: Tensor) -> Family:
    if tensor._family is None:
        tensor._family = Family(tensor)
    return tensor._family


def aliases_of(storage: Storage) -> Aliases:
    return storage.aliases or vars(storage).setdefault("aliases", Aliases())


def tensors_on(storage: Storage) -> list[Tensor]:
    """The live tensors that are known to use a storage."""
    if storage.aliases is None or storage.aliases._tensors is None:
        return []
    tensors = [ref() for ref in storage.aliases._tensors.copy().values()]
    return [each for each in tensors if each is not None and each._pending is None and each._array.storage is storage]


def note_shared(first: Tensor, second: Tensor) -> Tensor:
    """Notes that two tensors share memory but not history, and returns the second."""
    aliases = aliases_of(first._array.storage)
    aliases.add(first)
    aliases.add(second)
    return second


def note_view(base: Tensor, view: Tensor, own_backward: bool = False) -> Tensor:
    """Notes that writing to either tensor changes the other's value and history, and returns the view."""
    family = view._family = family_of(base)
    if view._requires_grad and family.root() is base:
        family.node = base._node
    if own_backward:
        family.is_sealed = True
    return note_shared(base, view)


def changes_unseen(storage: Storage) -> bool:
    """Whether NumPy or another library may write it, so that reading it cannot be put off."""
    return storage.aliases is not None and storage.aliases.pinned
