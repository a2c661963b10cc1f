"""Arrays: strided views of a storage, with no autograd. Back ends compute on these, and tensors wrap them."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, cast

from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from hangsafe._device.interface import Backend
    from hangsafe.engine import Var

_var_creation = threading.Lock()
LATER = object()


class Reader(Protocol):
    def launch(self) -> Any:
        """Gives LATER to be called for the next write too."""


class _Readers(set["weakref.ref[Reader]"]):
    def __call__(self) -> None:
        staying: set[weakref.ref[Reader]] = set()
        # A launch can wait for another thread, which may add a reader meanwhile.
        while due := self - staying:
            for ref in due:
                reader = ref()
                if reader is not None and reader.launch() is LATER:
                    staying.add(ref)
                else:
                    self.discard(ref)


class Storage:
    """What must be settled before a block of memory is read or overwritten.

    A back end calls `before_read` or `before_write` wherever it reaches for the memory, so no op can forget to.
    The defaults live on the class because most storages never change them, and a tiny op pays for each assignment.
    """

    var: Var | _PutOff | None = None  # a var is made when a pushed op first names this storage
    version = 0  # counts overwrites, so that autograd can tell when a saved value is gone
    on_overwrite: Callable[[], None] | None = None  # launches the deferred ops that read this storage
    aliases: Any = None  # the tensors that share this storage, once there is more than one

    def before_read(self) -> None:
        if self.var is not None:
            self.var._wait_to_read()

    def before_write(self) -> None:
        self.retire_value()
        if self.var is not None:
            self.var._wait_to_write()

    def engine_var(self, write: bool) -> Var:
        """The var for an op that is about to be pushed."""
        if isinstance(self.var, _PutOff):
            self.var.carry_out()
        if write:
            self.retire_value()
        with _var_creation:
            if self.var is None:
                from hangsafe.engine import Var

                self.var = Var("tensor")
            return cast("Var", self.var)

    def put_off(self, write: Callable[[], object]) -> None:
        """Ends the present value now, and calls `write` for the next only when the memory is reached for."""
        self.retire_value()
        self.var = _PutOff(self, write)

    def launch_before_overwrite(self, reader: Reader) -> None:
        """Calls `reader.launch()` before the next write, if the reader is still alive then."""
        readers: Any = self.on_overwrite
        if readers is None:
            readers = vars(self).setdefault("on_overwrite", _Readers())
        readers.add(weakref.ref(reader, readers.discard))

    def retire_value(self) -> None:
        if self.on_overwrite is not None:
            self.on_overwrite()
        self.version += 1


class _PutOff:
    """Takes the place of a storage's var, which every access checks already."""

    def __init__(self, storage: Storage, write: Callable[[], object]) -> None:
        self._storage = weakref.ref(storage)
        self._var: Var | None = storage.var._var if isinstance(storage.var, _PutOff) else storage.var
        self._write: Callable[[], object] | None = write
        self._lock = threading.RLock()

    def carry_out(self) -> None:
        with self._lock:
            write, self._write, storage = self._write, None, self._storage()
            if write is not None and storage is not None:
                version = storage.version
                write()
                storage.var, storage.version = self._var, version

    def _wait_to_read(self) -> None:
        self.carry_out()
        if self._var is not None:
            self._var._wait_to_read()

    def _wait_to_write(self) -> None:
        self.carry_out()
        if self._var is not None:
            self._var._wait_to_write()


class Array(ABC):
    """`shape` elements of `dtype`, `strides` apart in `storage`. None of these fields ever changes."""

    __slots__ = ("backend", "dtype", "shape", "storage")

    backend: Backend
    dtype: DType
    shape: Shape
    storage: Storage

    @property
    @abstractmethod
    def strides(self) -> Shape: ...

    @property
    @abstractmethod
    def offset(self) -> int:
        """Where the first element is, in elements from a point that all arrays on this storage share."""

    @abstractmethod
    def view(self, shape: Shape, strides: Shape, offset: int = 0) -> Array:
        """Another view of the same storage, starting `offset` elements after this one's first. Not checked."""
