"""One process as it is seen from outside: its threads, its children and, once something is quiet, its stacks."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from hangsafe._diagnosis.describe import job_name
from hangsafe._diagnosis.sites import Site

from .. import procfs, stacks
from ..procfs import Process
from .driver_memory import DriverMemory, shared_with_gpu
from .files import OpenFiles, numbers_in
from .loops import Loop, loop_around, pauses_on_purpose
from .pickled_code import located
from .threads import Thread

_MULTIPROCESSING_SERVICE = re.compile(r"from multiprocessing\.(resource_tracker|forkserver) import")
_DUMP_S, _DUMP_TRIES = 4.0, 3
_IS_PYTHON = re.compile(r"python[\d.]*[dt]*( \(deleted\))?")


@dataclass
class PythonStack:
    name: str
    holds_gil: bool
    frames: list[Site]  # innermost first
    loop: Loop | None
    pauses_on_purpose: bool

    @property
    def site(self) -> Site | None:
        return next((frame for frame in self.frames if frame.is_users), self.frames[0] if self.frames else None)

    @property
    def place(self) -> object:
        """The same anywhere in one loop."""
        return self.loop.site if self.loop else self.site

    def is_in(self, file: str, *functions: str) -> bool:
        """Whether one of the innermost frames is such a function's. Some py-spy versions put its class first."""
        return any(each.file.endswith(file) and each.function.split(".")[-1] in functions for each in self.frames[:5])


class Observed:
    def __init__(self, process: Process, stall_after: float) -> None:
        self.process, self.pid = process, process.pid
        self.threads: dict[int, Thread] = {}
        self.stall_after = stall_after
        self.sampled_at = 0.0
        self.worked_at = 0.0  # when its GPU, or children that have since ended, were last seen to have worked
        self.gpu = DriverMemory(self.pid, stall_after, shared_with_gpu)
        self._reaped_ticks: int | None = None
        self._stacks: dict[int, PythonStack] = {}
        self._stacks_at = 0.0
        self._failures = 0

    @property
    def command(self) -> list[str]:
        return procfs.read(self.pid, "cmdline").removesuffix("\0").split("\0")

    @property
    def name(self) -> str:
        return job_name(self.command)

    @property
    def is_python(self) -> bool:
        return _IS_PYTHON.fullmatch(os.path.basename(procfs.link(self.pid, "exe"))) is not None

    @property
    def is_service(self) -> bool:
        """Whether it is one of multiprocessing's own, which inherit descriptors and then only wait."""
        if not _MULTIPROCESSING_SERVICE.search(" ".join(self.command)):
            return False
        parent = procfs.read(self.process.parent, "cmdline")  # a fork server's children keep its command line
        return not _MULTIPROCESSING_SERVICE.search(parent)

    @property
    def watcher_command(self) -> str:
        """Such as `run` or `reporter`, if it is a watcher. Its work is then none of the job's."""
        match self.command[1:]:
            case ["-m", "hangsafe_watchdog", command, *_]:
                return command
            case [script, command, *_] if os.path.basename(script) == "hangsafe":
                return command
        return ""

    @property
    def stacks_are_coming(self) -> bool:
        """A dump that does not pause its process fails now and then, which must not decide a verdict."""
        return 0 < self._failures < _DUMP_TRIES

    def children(self) -> list[int]:
        tids = numbers_in(f"/proc/{self.pid}/task")
        if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):  # not every kernel has it
            return [each.pid for each in procfs.descendants(self.pid) if each.parent == self.pid]
        return [int(word) for tid in tids for word in procfs.read(self.pid, f"task/{tid}/children").split()]

    def thread(self, tid: int, now: float) -> Thread:
        if tid not in self.threads:
            self.threads[tid] = Thread(self.pid, tid, now, self.stall_after)
        return self.threads[tid]

    def sample(self, now: float, files: OpenFiles) -> None:
        self.threads = {tid: self.thread(tid, now) for tid in numbers_in(f"/proc/{self.pid}/task")}
        for thread in self.threads.values():
            if thread.sampled_at < now:
                thread.sample(now, files)
        # A build's compilers may each come and go between two samples.
        ticks = sum(map(int, procfs.read(self.pid, "stat").rpartition(")")[2].split()[13:15]))
        if self._reaped_ticks is not None and ticks - self._reaped_ticks > 1:
            self.worked_at = now
        self._reaped_ticks, self.sampled_at = ticks, now
        self.gpu.scan(now)
        self.worked_at = max(self.worked_at, self.gpu.changed_at)

    def stack(self, thread: Thread, now: float) -> PythonStack | None:
        """From a recent dump, which is taken again only if this thread has run since."""
        lasts = self.stall_after / 3 if self._stacks or not self._failures else self.stall_after / 8 * 2**self._failures
        stale = thread.ran_at > self._stacks_at or not self._stacks
        if not self._stacks_at or (stale and now - self._stacks_at >= lasts):
            self._dump(now)
        return self._stacks.get(thread.own_id)

    def is_native(self, thread: Thread, now: float) -> bool:
        """Whether it is a library's thread, of which the interpreter knows nothing."""
        return thread.tid != self.pid and self.stack(thread, now) is None and bool(self._stacks)

    def look_for_a_poll(self, thread: Thread, now: float) -> None:
        """A poll that logs or reads a file on each turn never looks quiet, so only its source gives it away.

        A stack dump is dear, so a thread that keeps dozing for other reasons is looked at ever more rarely.
        """
        dozed = now - thread.dozing_since
        if dozed >= self.stall_after / 3 and now - self._stacks_at >= (0 if thread.repeats_itself else dozed / 2):
            self.stack(thread, now)

    def last_stack(self, thread: Thread) -> PythonStack | None:
        return self._stacks.get(thread.own_id)

    def _dump(self, now: float) -> None:
        earlier_at, earlier = self._stacks_at, self._stacks
        self._stacks_at, self._stacks = now, {}
        if not self.is_python:
            return
        for stack in stacks.python_stacks(self.process, _DUMP_S):
            frames = _own_frames(
                [Site(*located(self.pid, (each.file, each.line, each.function))) for each in stack.frames]
            )
            (thread,) = stack.threads
            main = self.threads.get(self.pid)
            # Before Python 3.11 a dump that does not pause the process may lack the threads' ids.
            tid = thread.tid or (main.own_id if main and thread.name == "MainThread" else 0)
            on_purpose = bool(frames) and pauses_on_purpose(self.pid, frames[0])
            self._stacks[tid] = PythonStack(
                thread.name, thread.holds_gil, frames, loop_around(self.pid, frames), on_purpose
            )
        for each in self.threads.values():
            before, after = earlier.get(each.own_id), self._stacks.get(each.own_id)
            if after:
                each.repeats_itself = bool(after.loop and after.loop.repeats_itself)
                each.is_heartbeat = bool(after.loop and after.loop.heartbeat)
            if before and after and each.tries > 1 and each.quiet_since <= earlier_at and before.place != after.place:
                each.moved(now)  # from one pause to another
        self._failures = 0 if self._stacks else min(self._failures + 1, 6)


def _own_frames(frames: list[Site]) -> list[Site]:
    """A forked child still has, further out, the frames of the parent that started it."""
    for depth, frame in enumerate(frames):
        if frame.function.endswith("_bootstrap") and frame.file.endswith("multiprocessing/process.py"):
            return frames[: depth + 1]
    return frames
