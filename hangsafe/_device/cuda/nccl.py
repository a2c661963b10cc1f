"""The calls into NCCL. Communicators are non-blocking, which is what makes it safe to abort one from another thread."""

from __future__ import annotations

import ctypes
import threading
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

from hangsafe._device.cuda import libraries

_IN_PROGRESS = 7
_OPS = {"sum": 0, "product": 1, "max": 2, "min": 3}
_TYPES = {"int8": 0, "uint8": 1, "int32": 2, "int64": 4, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_BYTES = _TYPES["uint8"]
_CONFIG_MAGIC, _CONFIG_VERSION = 0xCAFEBEEF, 21400


class NcclError(RuntimeError):
    pass


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """ncclConfig_t as of NCCL 2.14. Later releases give their defaults to the fields past `size`."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


@cache
def _library() -> Any:
    library = libraries.load("nccl")
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = ctypes.c_char_p
    return library


def _check(name: str, status: int) -> None:
    if status not in (0, _IN_PROGRESS):
        kind = _library().ncclGetErrorString(status).decode(errors="replace")
        detail = (_library().ncclGetLastError(None) or b"").decode(errors="replace").strip()
        raise NcclError(f"{name} failed with {kind}{f': {detail}' if detail else ''}")


def new_id() -> bytes:
    """What all ranks need in order to find each other. The process that made it must live until they have."""
    unique = _UniqueId()
    _check("ncclGetUniqueId", _library().ncclGetUniqueId(byref(unique)))
    return bytes(unique)


class Communicator:
    """On the calling thread's current device. After making it, and after each collective, poll `is_ready`."""

    def __init__(self, unique_id: bytes, rank: int, size: int) -> None:
        self._lock = threading.Lock()  # an abort frees the handle
        self._handle = c_void_p()
        config = _Config(_Config.blocking.offset + _Config.blocking.size, _CONFIG_MAGIC, _CONFIG_VERSION, 0)
        unique = _UniqueId.from_buffer_copy(unique_id)
        status = _library().ncclCommInitRankConfig(byref(self._handle), size, unique, rank, byref(config))
        _check("ncclCommInitRankConfig", status)

    def _call(self, name: str, before: tuple[Any, ...], *after: Any) -> None:
        with self._lock:
            if not self._handle:
                raise NcclError("the NCCL communicator has been aborted")
            _check(name, getattr(_library(), name)(*before, self._handle, *after))

    def is_ready(self) -> bool:
        """Whether the last call has reached its stream. Raises for that call's error, or for the network's."""
        state = c_int()
        self._call("ncclCommGetAsyncError", (), byref(state))
        _check("NCCL", state.value)
        return state.value != _IN_PROGRESS

    def all_reduce(self, address: int, count: int, type_name: str, op: str, stream: int) -> None:
        arguments = c_void_p(address), c_void_p(address), c_size_t(count), _TYPES[type_name], _OPS[op]
        self._call("ncclAllReduce", arguments, c_void_p(stream))

    def broadcast(self, address: int, size: int, root: int, stream: int) -> None:
        arguments = c_void_p(address), c_void_p(address), c_size_t(size), _BYTES, root
        self._call("ncclBroadcast", arguments, c_void_p(stream))

    def all_gather(self, source: int, target: int, size: int, stream: int) -> None:
        self._call("ncclAllGather", (c_void_p(source), c_void_p(target), c_size_t(size), _BYTES), c_void_p(stream))

    def abort(self) -> None:
        """Makes its kernels end at once. The call itself returns only when no CUDA graph holds one of them."""
        with self._lock:
            handle, self._handle = self._handle, c_void_p()
        if handle:
            _library().ncclCommAbort(handle)
