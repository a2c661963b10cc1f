"""Arrays: strided views of a storage, with no autograd. Back ends compute on these, and tensors wrap them."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from hangsafe._device.interface import Backend
    from hangsafe.engine import Var

_var_creation = threading.Lock()


class Storage:
    """What must be settled before a block of memory is read or overwritten.

    A back end calls `before_read` or `before_write` wherever it reaches for the memory, so no op can forget to.
    The defaults live on the class because most storages never change them, and a tiny op pays for each assignment.
    """

    var: Var | None = None  # made when a pushed op first names this storage
    version = 0  # counts overwrites, so that autograd can tell when a saved value is gone
    on_overwrite: Callable[[], None] | None = None  # launches the deferred ops that read this storage
    aliases: Any = None  # the tensors that share this storage, once there is more than one

    def before_read(self) -> None:
        if self.var is not None:
            self.var._wait_to_read()

    def before_write(self) -> None:
        self._retire_value()
        if self.var is not None:
            self.var._wait_to_write()

    def engine_var(self, write: bool) -> Var:
        """The var for an op that is about to be pushed."""
        if write:
            self._retire_value()
        with _var_creation:
            if self.var is None:
                from hangsafe.engine import Var

                self.var = Var("tensor")
            return self.var

    def _retire_value(self) -> None:
        if self.on_overwrite is not None:
            self.on_overwrite()
        self.version += 1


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

    @abstractmethod
    def view(self, shape: Shape, strides: Shape, offset: int = 0) -> Array:
        """Another view of the same storage, starting `offset` elements after this one's first. Not checked."""
