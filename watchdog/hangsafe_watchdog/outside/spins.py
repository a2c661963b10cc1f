"""Tells a thread that spins inside one CUDA call from a GPU-bound loop, which has the same stack and CPU use.

What differs is memory. Between two calls a loop runs the interpreter and the driver, which leaves traces in the
interpreter's static data and on the thread's own stack. Both can be read without pausing the job.
"""

from __future__ import annotations

import ctypes
import os
import re
import time
import zlib

from .. import procfs, stacks
from . import memory
from .calls import Call
from .files import OpenFiles
from .processes import Observed
from .threads import Thread

_WAITING_CALL = re.compile(r"cu(da)?(\w*Synchronize|Memcpy|MemFree|Free|Launch|GraphLaunch|ModuleLoad|LibraryLoad)\w*")
_COMPILER = re.compile(r"ptxjit|nvrtc|nvvm|nvJitLink|gpucomp", re.IGNORECASE)
_INTERPRETER = re.compile(r"/(lib)?python[\d.]*[dt]*(\.so[\d.]*)?$")
_GET_ROBUST_LIST = {"x86_64": 274, "aarch64": 100}.get(os.uname().machine)
_STACK_BYTES = 256 << 10
_MAX_DATA_BYTES = 8 << 20
_PAGE, _WORD = 4096, 8
_MAX_SCRATCH_WORDS, _MAX_SCRATCH_SPAN = 48, 2048  # a few frames that read a clock; a launch writes far more


class Spin:
    """Follows one busy thread, and sets its call to "gpu" for as long as it stays inside one CUDA call."""

    def __init__(self, process: Observed, thread: Thread, now: float) -> None:
        self._process, self._thread = process, thread
        self._busy_since = now
        self._looks = 0
        self._checked_at = 0.0
        self._data: list[tuple[int, int]] = []
        self._stack_span = (0, 0)
        self._digest = 0
        self._stack = b""
        self._scratch: set[int] = set()  # words of the stack that the spinning itself writes to
        self._still_since = 0.0
        self._asked = 0

    def check(self, now: float) -> None:
        thread, stall_after = self._thread, self._process.stall_after
        if not self._data:
            self._look_for_empty_loop(now)
            if now - self._checked_at < stall_after / 4:
                return
            self._checked_at = now
            self._data, self._stack_span = regions(thread)
            if not self._data:
                return
        if self._has_run(now):
            self._still_since, self._asked = now, 0
            if thread.call.kind == "gpu":
                thread.call = Call("running")
                thread.moved(now)
        # Asking pauses the process, so a long call into any other library is asked about ever more rarely.
        elif thread.call.kind != "gpu" and now - self._still_since >= stall_after / 4 * 2**self._asked:
            self._asked += 1
            if name := self._cuda_call():
                thread.call, thread.quiet_since, thread.notable_at = Call("gpu", name=name), self._still_since, 0.0
        self._checked_at = now

    def _look_for_empty_loop(self, now: float) -> None:
        """A stack dump is dear, so a thread that stays busy is looked at ever more rarely."""
        thread = self._thread
        due = now - self._busy_since >= self._process.stall_after / 2 * 2**self._looks
        if thread.tid == thread.pid and (due or thread.spinning_since):
            self._looks += due
            stack = self._process.stack(thread, now)
            spins = stack and stack.loop and stack.loop.empty and not stack.loop.bounded
            thread.spinning_since = (thread.spinning_since or now) if spins else 0.0

    def _has_run(self, now: float) -> bool:
        pid = self._thread.pid
        digest = 0
        for start, end in self._data:
            digest = zlib.crc32(memory.read(pid, start, end - start), digest)
        interpreter_ran, self._digest = digest != self._digest, digest
        before, self._stack = self._stack, self._read_stack()
        changed = changed_words(before, self._stack)
        if not digest or (interpreter_ran and len(changed) > _MAX_SCRATCH_WORDS):
            return True
        if interpreter_ran and not (self._stack and self._others_ran(now)):
            return True
        if changed - self._scratch:
            for _ in range(3):
                time.sleep(0.001)
                again = changed_words(self._stack, self._read_stack())
                self._scratch |= again | {word - _WORD for word in again}  # a clock's seconds precede its nanoseconds
        span = max(self._scratch, default=0) - min(self._scratch, default=0)
        if len(self._scratch) > _MAX_SCRATCH_WORDS or span > _MAX_SCRATCH_SPAN:
            self._scratch = set()
        return bool(changed - self._scratch)

    def _read_stack(self) -> bytes:
        start, end = self._stack_span
        return memory.read(self._thread.pid, start, end - start)

    def _others_ran(self, now: float) -> bool:
        """Whether another Python thread, such as a heartbeat, can account for the interpreter's traces."""
        if self._process.sampled_at < now:  # only its main thread has been
            self._process.sample(now, OpenFiles())
        threads = self._process.threads.values()
        others = [each for each in threads if each is not self._thread and each.ran_at > self._checked_at]
        # Which threads are Python's seldom changes, and a dump at each check would burden every GPU-bound job.
        if others and not self._process.last_stack(self._thread):
            self._process.stack(self._thread, now)
        return any(map(self._process.last_stack, others))

    def _cuda_call(self) -> str:
        for stack in stacks.native_stacks(self._process.process):
            if stack.threads[0].tid not in (self._thread.tid, self._thread.own_id):
                continue
            if any(_COMPILER.search(frame.file) for frame in stack.frames if frame.native):
                return ""
            calls = (_WAITING_CALL.fullmatch(frame.function) for frame in stack.frames if frame.native)
            unnamed = "a driver call" if any("libcuda.so" in frame.file for frame in stack.frames) else ""
            return next((re.sub(r"(_v\d+|_pt[sd][sz])+$", "", call[0]) for call in calls if call), unnamed)
        return ""


def regions(thread: Thread) -> tuple[list[tuple[int, int]], tuple[int, int]]:
    """The interpreter's static data and the thread's stack. Nothing, in a process that has not loaded the driver."""
    maps = procfs.read(thread.pid, "maps")
    if "/libcuda.so" not in maps:
        return [], (0, 0)
    data: list[tuple[int, int]] = []
    stack, anchor = (0, 0), _thread_anchor(thread.tid) if thread.tid != thread.pid else 0
    follows_data = False
    for row in (line.split(maxsplit=5) for line in maps.splitlines()):
        start, end = (int(part, 16) for part in row[0].split("-"))
        name = row[5] if len(row) > 5 else ""
        is_data = row[1].startswith("rw") and _INTERPRETER.search(name) is not None
        if is_data or (follows_data and not name and data[-1][1] == start):  # zeroed data has no file
            data.append((start, min(end, start + _MAX_DATA_BYTES)))
        follows_data = is_data
        if start <= anchor < end:
            stack = (max(start, anchor - _STACK_BYTES), anchor)
        elif name == "[stack]" and thread.tid == thread.pid:
            stack = (max(start, end - _STACK_BYTES), end)
    return data, stack


def _thread_anchor(tid: int) -> int:
    """An address at the top of a thread's stack, where glibc keeps its robust list. A running thread shows no other."""
    head, size = ctypes.c_size_t(), ctypes.c_size_t()
    if _GET_ROBUST_LIST:
        ctypes.CDLL(None).syscall(_GET_ROBUST_LIST, tid, ctypes.byref(head), ctypes.byref(size))
    return head.value


def changed_words(before: bytes, after: bytes) -> set[int]:
    changed: set[int] = set()
    for page in range(0, len(after), _PAGE) if before != after else ():
        if before[page : page + _PAGE] != after[page : page + _PAGE]:
            starts = range(page, page + _PAGE, _WORD)
            changed.update(start for start in starts if before[start : start + _WORD] != after[start : start + _WORD])
    return changed
