"""Which tensors share memory, and what must happen before that memory is overwritten."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from hangsafe._device.array import Array, Storage

if TYPE_CHECKING:
    from hangsafe._tensor.tensor import Tensor


class Aliases:
    """The tensors on one storage. That a storage has this at all means that it may be reached by several routes."""

    _tensors: dict[int, weakref.ref[Tensor]] | None = None
    _prune_at = 8
    pinned = False  # something that is not a tensor knows the address, so writes must really go there
    source: weakref.ref[Storage] | None = None  # what this storage would be a view of, had `view` not had to copy
    stale: _Stale | None = None

    def add(self, tensor: Tensor) -> None:
        tensors = self._tensors or vars(self).setdefault("_tensors", {})
        tensors[id(tensor)] = weakref.ref(tensor)
        if len(tensors) > self._prune_at:
            for key, ref in tensors.copy().items():
                if ref() is None:
                    tensors.pop(key, None)
            self._prune_at = 2 * len(tensors) + 8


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


def note_view(base: Tensor, view: Tensor) -> Tensor:
    """Notes that writing to either tensor changes the other's value and history, and returns the view."""
    if base._family is None:
        base._family = object()
    view._family = base._family
    return note_shared(base, view)


def note_false_view(base: Tensor, copy: Tensor) -> Tensor:
    """Notes a copy that the user takes for a view, so that a write to either side cannot go unnoticed."""
    source = base._array.storage
    aliases_of(source).add(base)
    aliases = aliases_of(copy._array.storage)
    aliases.add(copy)
    aliases.source = weakref.ref(source)
    aliases.stale = _Stale(copy._array.storage)
    launch_before_overwrite(source, aliases.stale)
    return copy


def check_writable(op: str, array: Array) -> None:
    aliases = array.storage.aliases
    source = aliases.source() if aliases.source is not None else None
    if source is not None and tensors_on(source):
        raise RuntimeError(
            f"{op}: got the result of a .view() that had to copy, because its source is not row-major in memory "
            "(images are channels-last), so this write would not reach the source. Write to the source itself, or "
            "use .reshape() if a copy is fine."
        )


class Reader(Protocol):
    def launch(self) -> Any: ...


class _Readers(set["weakref.ref[Reader]"]):
    def __call__(self) -> None:
        # A launch can wait for another thread, which may add a reader meanwhile.
        while self:
            for ref in self.copy():
                reader = ref()
                if reader is not None:
                    reader.launch()
                self.discard(ref)


def launch_before_overwrite(storage: Storage, reader: Reader) -> None:
    """Calls `reader.launch()` before the storage's next write, if the reader is still alive then."""
    readers = vars(storage).setdefault("on_overwrite", _Readers())
    readers.add(weakref.ref(reader, readers.discard))


class _Stale:
    """Makes the tensors of a false view unreadable when their source is overwritten."""

    def __init__(self, storage: Storage) -> None:
        self._storage = weakref.ref(storage)

    def launch(self) -> None:
        storage = self._storage()
        for tensor in [] if storage is None else tensors_on(storage):
            tensor._pending = _Unreadable(tensor._array)
            del tensor._array


class _Unreadable:
    def __init__(self, array: Array) -> None:
        self.shape = array.shape
        self.dtype = array.dtype
        self.backend = array.backend

    def launch(self) -> NoReturn:
        raise RuntimeError(
            "view: this tensor is a copy, because its source is not row-major in memory (images are channels-last), "
            "and the source has been overwritten since. Call .view() again, or use .reshape() to keep old values."
        )
