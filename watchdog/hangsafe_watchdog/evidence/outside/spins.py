"""Tells a thread that spins inside one CUDA call from a GPU-bound loop, which has the same stack and CPU use.

What differs is whether the memory that the driver shares with the GPU is still.
"""

from __future__ import annotations

import re

from hangsafe._diagnosis.facts import Call
from hangsafe._diagnosis.report import Frame
from hangsafe._diagnosis.sites import Site

from .. import stacks
from .clock_callers import clock_callers
from .driver_memory import DriverMemory, heap
from .processes import Observed
from .threads import Thread

_WAITING_CALL = re.compile(r"cu(da)?(\w*Synchronize|Memcpy|MemFree|Free|Launch|GraphLaunch|ModuleLoad|LibraryLoad)\w*")
_COMPILER = re.compile(r"ptxjit|nvrtc|nvvm|nvJitLink|gpucomp", re.IGNORECASE)
_FAILED_ASK = 0.5  # a dump that gave no answer is tried again sooner


class Spins:
    """Follows the threads that are always found runnable."""

    def __init__(self) -> None:
        self._spins: dict[Thread, Spin] = {}

    def check(self, threads: list[tuple[Observed, Thread]], now: float) -> None:
        earlier, self._spins = self._spins, {}
        for process, thread in threads:
            is_runnable = thread.sample.call.kind in ("running", "stopped")
            if is_runnable and not process.records_cuda and not thread.sample.name.startswith("NCCL "):
                self._spins[thread] = earlier.get(thread) or Spin(process, thread, now)
                if thread in earlier:
                    earlier[thread].check(now)
            else:
                thread.cuda_call = None


class Spin:
    """Follows one busy thread, and gives it a `cuda_call` for as long as it stays inside one."""

    def __init__(self, process: Observed, thread: Thread, now: float) -> None:
        self._process, self._thread = process, thread
        self._still_since, self._asked = now, 0.0
        self._heap = DriverMemory(process.pid, process.stall_after, heap)
        self._memory = process.gpu
        self._frames: list[Site] = []  # where it was when it was found in a CUDA call

    def check(self, now: float) -> None:
        thread, patience = self._thread, self._process.stall_after / 4 * 2**self._asked
        if self._memory.size and thread.call.kind != "gpu" and self._process.is_native(thread, now):
            return  # such as OpenMP's workers: py-spy never shows them, so asking only pauses the job
        if self._has_moved(now):
            self._still_since, self._asked, thread.cuda_call = now, 0, None
        # Asking pauses the process, so one that computes while its GPU idles is asked ever more rarely.
        elif self._memory.size and thread.call.kind != "gpu" and now - self._still_since >= patience:
            name = self._cuda_call()
            self._asked += _FAILED_ASK if name is None else 1
            if name:
                self._frames = []
                thread.cuda_call = Call("gpu", name=name, since=self._still_since)

    def _has_moved(self, now: float) -> bool:
        if self._thread.call.kind == "gpu" and (stack := self._process.stack(self._thread, now)):
            # It may have been caught in a short call on an idle GPU, and have gone on computing.
            before, self._frames = self._frames, list(stack.frames)
            if before and before != self._frames:
                return True
        self._memory = self._process.gpu
        self._memory.check(now)
        if not self._memory.size and self._thread.tid == self._thread.pid:
            self._memory = self._heap
            self._memory.check(now)
        return self._memory.changed_at > self._still_since

    def _cuda_call(self) -> str | None:
        """Its name, empty if the thread is in none, or None if its native frames could not be had."""
        process, tids = self._process.process, (self._thread.tid, self._thread.own_id)
        found = [
            each.frames for each in stacks.native_stacks(process, stacks.DEADLINE_S) if each.threads[0].tid in tids
        ]
        callers: list[set[str]] = []
        if not any(map(_is_sound, found)) and any(map(_is_in_vdso, found)):
            with clock_callers(self._thread.pid, self._thread.tid) as callers:
                found = stacks.sampled_native_frames(process, tids)
        names = [_waiting_call(frames) for frames in found if _is_sound(frames)]
        from_driver = sum(any(name.startswith("libcuda.so") for name in each) for each in callers)
        if not names and from_driver > len(callers) / 2:
            return "a sync"
        return max(names, key=names.count, default=None)


def _is_in_vdso(frames: list[Frame]) -> bool:
    return bool(frames) and frames[0].file == "[vdso]"


def _is_sound(frames: list[Frame]) -> bool:
    """py-spy's unwinder loses its way in the vDSO, which is where a sync that polls the clock mostly is."""
    return any(frame.native for frame in frames) and not _is_in_vdso(frames)


def _waiting_call(frames: list[Frame]) -> str:
    """The CUDA call in these frames that waits for the GPU, or nothing."""
    if any(_COMPILER.search(frame.file) for frame in frames if frame.native):
        return ""
    for frame in frames:
        if frame.native and (call := _WAITING_CALL.fullmatch(frame.function)):
            return re.sub(r"(_v\d+|_pt[sd][sz])+$", "", call[0])
    # The driver is stripped, and an entry point that jumps on leaves no frame.
    in_driver = any("libcuda.so" in frame.file for frame in frames)
    return "a sync" if in_driver and any("synchronize" in frame.function.lower() for frame in frames) else ""
