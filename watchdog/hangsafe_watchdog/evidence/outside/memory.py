"""Reads another process's memory, without pausing it. That needs the right to ptrace it."""

from __future__ import annotations

import ctypes
import os
import struct

from ..procfs import inner_pid

_libc = ctypes.CDLL(None)
_libc.process_vm_readv.restype = ctypes.c_ssize_t
_Span = ctypes.c_size_t * 2
_PAGE = 4096
_TID_OFFSET = {"x86_64": 720, "aarch64": 208}.get(os.uname().machine)
_MAX_PID = 1 << 22


def read(pid: int, address: int, size: int) -> bytes:
    """As much as could be read, which may be nothing."""
    buffer = ctypes.create_string_buffer(size)
    local, remote, one = _Span(ctypes.addressof(buffer), size), _Span(address, size), ctypes.c_ulong(1)
    count = _libc.process_vm_readv(inner_pid(pid), local, one, remote, one, ctypes.c_ulong(0))
    return ctypes.string_at(buffer, max(count, 0))


def unpack(pid: int, address: int, layout: str) -> tuple[int, ...] | None:
    size = struct.calcsize(layout)
    data = read(pid, address, size)
    return struct.unpack(layout, data) if len(data) == size else None


def text(pid: int, address: int) -> str:
    in_page = _PAGE - address % _PAGE  # the next page may not be mapped
    data = read(pid, address, in_page) + read(pid, address + in_page, _PAGE)
    return data.partition(b"\0")[0].decode(errors="replace")


def thread_id(pid: int, pthread: int) -> int:
    """The OS id that glibc keeps in a `pthread_t`, or 0. Before Python 3.11, py-spy has to pause a process for it."""
    found = unpack(pid, pthread + _TID_OFFSET, "i") if _TID_OFFSET else None
    return found[0] if found and 0 < found[0] <= _MAX_PID else 0
