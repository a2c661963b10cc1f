"""Finds the memory that the CUDA driver shares with the GPU, where every launch and completion leaves a mark."""

from __future__ import annotations

import mmap

from .. import procfs
from . import memory

_BLOCK_BYTES = 2 << 20
_MAX_BYTES = 512 << 20
_LOW_ADDRESSES = 1 << 40  # the driver keeps its command buffers and semaphores below this

Span = tuple[int, int]  # address and size


def driver_memory(pid: int, tid: int) -> list[Span]:
    """The chunks to watch for this thread. Small mappings come first, since the semaphores are in one of those."""
    mappings = procfs.mappings(pid)
    if not any("/libcuda.so" in each.path for each in mappings):
        return []
    shared = [each for each in mappings if _may_show_progress(each) and memory.read(pid, each.start, 1)]
    # Where those cannot be read, the driver's own books are in the heap, though other threads write there too.
    heap = [each for each in mappings if each.path == "[heap]" and tid == pid]
    watched = sorted(shared or heap, key=lambda each: each.size)
    if sum(each.size for each in watched) > _MAX_BYTES:
        return []
    return [
        (each.start + offset, min(_BLOCK_BYTES, each.size - offset))
        for each in watched
        for offset in range(0, each.size, _BLOCK_BYTES)
    ]


def _may_show_progress(mapping: procfs.Mapping) -> bool:
    """Leaves out the one mapping in which a running kernel's warps are flagged whenever another process gets its turn.

    Only its odd size marks it. Anything in doubt is watched, since that can hide a hang but never raise a false alarm.
    """
    if mapping.permissions != "rw-s" or not mapping.path.endswith("/nvidiactl"):
        return False
    return mapping.start < _LOW_ADDRESSES or mapping.size <= mmap.PAGESIZE or mapping.size % _BLOCK_BYTES == 0
