"""Watches the memory that the CUDA driver shares with the GPU, which can be read without pausing the job.

Each launch writes commands there, and each completion a semaphore, so it is still only while the GPU gets nowhere.
This is only for a process that has no CUDA recorder.
"""

from __future__ import annotations

import math
import mmap
import zlib
from collections.abc import Callable

from .. import procfs
from . import memory
from .files import numbers_in

_BLOCK_BYTES = 2 << 20
_MAX_BYTES = 512 << 20
_LOW_ADDRESSES = 1 << 40  # the driver keeps its command buffers and semaphores below this

Span = tuple[int, int]  # address and size


class DriverMemory:
    """The mappings of one process that `find` gives."""

    def __init__(self, pid: int, stall_after: float, find: Callable[[int], list[procfs.Mapping]]) -> None:
        self._pid, self._scan_interval, self._find = pid, stall_after / 5, find
        self._digests: dict[Span, int] = {}
        self._liveliest: Span | None = None
        self._scanned_at = -math.inf
        self.changed_at, self.changes = 0.0, 0

    @property
    def size(self) -> int:
        """How many bytes are watched: none in a process that does not use CUDA."""
        return sum(size for _, size in self._digests)

    def check(self, now: float) -> None:
        """Far cheaper than a scan while the GPU is at work."""
        if self.changed_at < now and self._liveliest and self._has_changed(self._liveliest):
            self.changed_at, self.changes = now, self.changes + 1
        elif self.changed_at < now:
            self.scan(now)

    def scan(self, now: float) -> None:
        """Reads all of it, unless that was just done."""
        if now - self._scanned_at < self._scan_interval:
            return
        self._scanned_at = now
        chunks = _chunks(self._find(self._pid))
        self._digests = {chunk: digest for chunk, digest in self._digests.items() if chunk in chunks}
        if changed := [chunk for chunk in chunks if self._has_changed(chunk)]:
            self.changed_at, self.changes, self._liveliest = now, self.changes + 1, changed[0]

    def _has_changed(self, chunk: Span) -> bool:
        if not (data := memory.read(self._pid, *chunk)):
            return False
        before, self._digests[chunk] = self._digests.get(chunk), zlib.crc32(data)
        return before != self._digests[chunk]


def has_recorder(pid: int) -> bool:
    """By its thread. The library alone says nothing, since the recorder stands back for NVIDIA's tools."""
    tids = numbers_in(f"/proc/{pid}/task") if "/libhangsafe_front.so" in procfs.read(pid, "maps") else ()
    return any(procfs.read(pid, f"task/{tid}/comm") == "hangsafe-cuda\n" for tid in tids)


def shared_with_gpu(pid: int) -> list[procfs.Mapping]:
    return [each for each in _cuda_mappings(pid) if _may_show_progress(each) and memory.read(pid, each.start, 1)]


def heap(pid: int) -> list[procfs.Mapping]:
    """For where the shared memory cannot be read. The driver's books on the main thread are here, among much else."""
    return [each for each in _cuda_mappings(pid) if each.path == "[heap]"]


def _cuda_mappings(pid: int) -> list[procfs.Mapping]:
    return procfs.mappings(pid) if "/libcuda.so" in procfs.read(pid, "maps") else []


def _chunks(mappings: list[procfs.Mapping]) -> list[Span]:
    """Small mappings come first, since the semaphores are in one of those."""
    if sum(each.size for each in mappings) > _MAX_BYTES:
        return []
    return [
        (each.start + offset, min(_BLOCK_BYTES, each.size - offset))
        for each in sorted(mappings, key=lambda each: each.size)
        for offset in range(0, each.size, _BLOCK_BYTES)
    ]


def _may_show_progress(mapping: procfs.Mapping) -> bool:
    """Leaves out the one mapping in which a running kernel's warps are flagged whenever another process gets its turn.

    Only its odd size marks it. Anything in doubt is watched, since that can hide a hang but never raise a false alarm.
    """
    if mapping.permissions != "rw-s" or not mapping.path.endswith("/nvidiactl"):
        return False
    return mapping.start < _LOW_ADDRESSES or mapping.size <= mmap.PAGESIZE or mapping.size % _BLOCK_BYTES == 0
