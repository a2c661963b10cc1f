"""Tells a thread that spins inside one CUDA call from a GPU-bound loop, which has the same stack and CPU use.

What differs is whether the memory that the driver shares with the GPU is still.
"""

from __future__ import annotations

import re

from hangsafe._diagnosis.report import Frame
from hangsafe._diagnosis.sites import Site

from .. import stacks
from .calls import Call
from .clock_callers import clock_callers
from .driver_memory import DriverMemory, heap
from .processes import Observed
from .threads import Thread

_WAITING_CALL = re.compile(r"cu(da)?(\w*Synchronize|Memcpy|MemFree|Free|Launch|GraphLaunch|ModuleLoad|LibraryLoad)\w*")
_COMPILER = re.compile(r"ptxjit|nvrtc|nvvm|nvJitLink|gpucomp", re.IGNORECASE)
_FAILED_ASK = 0.5  # a dump that gave no answer is tried again sooner


class Spin:
    """Follows one busy thread, and sets its call to "gpu" for as long as it stays inside one CUDA call."""

    def __init__(self, process: Observed, thread: Thread, now: float) -> None:
        self._process, self._thread = process, thread
        self._busy_since = self._still_since = now
        self._looks, self._asked = 0, 0.0
        self._heap = DriverMemory(process.pid, process.stall_after, heap)
        self._memory = process.gpu
        self._frames: list[Site] = []  # where it was when it was found in a CUDA call

    def check(self, now: float) -> None:
        thread, patience = self._thread, self._process.stall_after / 4 * 2**self._asked
        if self._memory.size and thread.call.kind != "gpu" and self._process.is_native(thread, now):
            return  # such as OpenMP's workers: py-spy never shows them, so asking only pauses the job
        if self._has_moved(now):
            self._still_since, self._asked = now, 0
            if thread.call.kind == "gpu":
                thread.call = Call("running")
                thread.moved(now)
        # Asking pauses the process, so one that computes while its GPU idles is asked ever more rarely.
        elif self._memory.size and thread.call.kind != "gpu" and now - self._still_since >= patience:
            name = self._cuda_call()
            self._asked += _FAILED_ASK if name is None else 1
            if name:
                self._frames = []
                thread.call, thread.quiet_since, thread.notable_at = Call("gpu", name=name), self._still_since, 0.0
        if thread.call.kind != "gpu":
            self._look_for_empty_loop(now)

    def _look_for_empty_loop(self, now: float) -> None:
        """A stack dump is dear, so a thread that stays busy is looked at ever more rarely."""
        thread = self._thread
        due = now - self._busy_since >= self._process.stall_after / 2 * 2**self._looks
        if thread.tid == thread.pid and (due or thread.spinning_since):
            self._looks += due
            stack = self._process.stack(thread, now)
            spins = stack and stack.loop and stack.loop.empty and not stack.loop.bounded
            thread.spinning_since = (thread.spinning_since or now) if spins else 0.0

    def _has_moved(self, now: float) -> bool:
        if self._thread.call.kind == "gpu" and (stack := self._process.stack(self._thread, now)):
            # It may have been caught in a short call on an idle GPU, and have gone on computing.
            before, self._frames = self._frames, stack.frames
            if before and before != stack.frames:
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


def spinner_for(process: Observed, thread: Thread, now: float) -> Thread | None:
    """The thread that is stuck in a CUDA call on this one's behalf: itself, or the one that runs its backward pass."""
    if thread.call.kind == "gpu":
        return thread
    spinner = next((each for each in process.threads.values() if each.call.kind == "gpu"), None)
    stack = process.stack(thread, now) if spinner and thread.call.kind == "futex" else None
    return spinner if stack and stack.frames and "/torch/autograd/" in stack.frames[0].file else None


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
