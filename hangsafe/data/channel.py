"""How a loader and one worker talk: messages on a socket, and arrays through shared memory.

No lock is shared and the memory has no name, so a worker that dies leaves nothing held and nothing to clean up.
"""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hangsafe._base import trees
from hangsafe._device import layout
from hangsafe.data.collate import as_array, has_no_array, is_numeric

_LENGTH = struct.Struct("Q")
_ALIGNMENT = 64


class Channel:
    """If the socket has a timeout, `check` is called after each, and may raise to give up."""

    def __init__(self, connection: socket.socket, check: Callable[[], None] = lambda: None) -> None:
        self._socket, self._check = connection, check

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        rest = memoryview(_LENGTH.pack(len(data)) + data)
        while rest:
            try:
                rest = rest[self._socket.send(rest, socket.MSG_NOSIGNAL) :]
            except TimeoutError:
                self._check()

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            try:
                count = self._socket.recv_into(rest)
            except TimeoutError:
                self._check()
                continue
            if not count:
                raise ConnectionResetError("the other end has closed")
            rest = rest[count:]
        return data


class _Placed(NamedTuple):
    """An array in a slot, as np.ndarray takes it."""

    shape: tuple[int, ...]
    dtype: str
    offset: int
    strides: tuple[int, ...]


class Slot:
    """Shared memory for one batch at a time. It grows to fit."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = os.memfd_create("hangsafe-batch") if descriptor is None else descriptor
        self._memory: Any = bytearray()

    def put(self, batch: Any) -> Any:
        """Copies the batch's arrays in, and returns what `get` needs."""
        leaves, structure = trees.flatten(batch)
        arrays, size = {}, 0
        for number, leaf in enumerate([leaf if has_no_array(leaf) else as_array(leaf) for leaf in leaves]):
            leaves[number] = leaf
            if is_numeric(leaf) and leaf.size:
                strides = layout.dense_like(leaf.shape, tuple(map(abs, leaf.strides)))
                leaves[number] = _Placed(leaf.shape, leaf.dtype.str, size, tuple(s * leaf.itemsize for s in strides))
                arrays[number] = leaf
                size += leaf.nbytes + -leaf.nbytes % _ALIGNMENT
        if size > len(self._memory):
            os.posix_fallocate(self.descriptor, 0, size)  # a lack of memory is then an error, and not SIGBUS
            self._memory = mmap.mmap(self.descriptor, size)
        for number, array in arrays.items():
            np.copyto(self._view(leaves[number]), array)
        return leaves, structure, size

    def get(self, packed: Any) -> Any:
        """The batch, whose arrays are valid until the next `put`."""
        leaves, structure, size = packed
        if size > len(self._memory):
            self._memory = mmap.mmap(self.descriptor, size)
        return trees.unflatten(structure, [self._view(leaf) if type(leaf) is _Placed else leaf for leaf in leaves])

    def _view(self, placed: _Placed) -> np.ndarray[Any, Any]:
        return np.ndarray(placed.shape, placed.dtype, self._memory, placed.offset, placed.strides)

    def close(self) -> None:
        self._memory = bytearray()
        os.close(self.descriptor)
