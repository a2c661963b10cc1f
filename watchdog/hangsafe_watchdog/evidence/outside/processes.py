"""One process as it is seen from outside: what it is, its threads and, on request, its stacks."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from hangsafe._base import launchers
from hangsafe._diagnosis.describe import job_name
from hangsafe._diagnosis.facts import End, ProcessSample, PythonStack
from hangsafe._diagnosis.sites import Site

from .. import procfs, stacks
from ..procfs import Process
from .driver_memory import DriverMemory, has_recorder, shared_with_gpu
from .files import OpenFiles, numbers_in
from .pickled_code import located
from .threads import Thread

_MULTIPROCESSING_SERVICE = re.compile(r"from multiprocess(ing)?\.(resource_tracker|forkserver) import")
_IS_PYTHON = re.compile(r"python[\d.]*[dt]*( \(deleted\))?")
_DUMP_S = 4.0
_INNERMOST_FRAMES = 6


class Observed:
    def __init__(self, process: Process, stall_after: float) -> None:
        self.process, self.pid = process, process.pid
        self.threads: dict[int, Thread] = {}
        self.stall_after = stall_after
        self.gpu = DriverMemory(self.pid, stall_after, shared_with_gpu)
        self.ends: dict[int, tuple[object, float, tuple[End, ...]]] = {}  # by tid: for which call, and when found
        self._is_contained = procfs.link(self.pid, "ns/pid") != f"pid:[{procfs.pid_namespace()}]"
        self._command = ""
        self._searched_at = 0.0
        self._sample = ProcessSample(self.pid, 0, "", ())
        self._stacks: dict[int, PythonStack] = {}
        self._stacks_at = 0.0
        self._failures = 0

    @property
    def name(self) -> str:
        return self._sample.name

    @property
    def role(self) -> str:
        return self._sample.role

    @property
    def records_cuda(self) -> bool:
        return self._sample.records_cuda

    @property
    def parent(self) -> int:
        return self._sample.parent

    def thread(self, tid: int) -> Thread:
        if tid not in self.threads:
            self.threads[tid] = Thread(self.pid, tid, self._is_contained)
        return self.threads[tid]

    def read(self, now: float, files: OpenFiles, only_main: bool = False) -> None:
        if not only_main:
            self.threads = {tid: self.thread(tid) for tid in numbers_in(f"/proc/{self.pid}/task")}
        threads = [self.thread(self.pid)] if only_main else list(self.threads.values())
        for thread in threads:
            thread.read(now, files)
        has_run = any(thread.ran_at == now for thread in threads)
        if has_run and len(fields := procfs.read(self.pid, "stat").rpartition(")")[2].split()) > 14:
            self._identify(int(fields[1]))
            reaped = (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
            sample = replace(self._sample, parent=int(fields[1]), has_terminal=fields[4] != "0", reaped_cpu=reaped)
            self._sample = replace(sample, has_timers=bool(procfs.read(self.pid, "timers")))
        if has_run and not self.records_cuda and now - self._searched_at >= self.stall_after / 5:
            self._searched_at, self._sample = now, replace(self._sample, records_cuda=has_recorder(self.pid))
        if not only_main and not self.records_cuda and (has_run or self.gpu.size):
            self.gpu.scan(now)

    def sample(self, only_main: bool = False) -> ProcessSample:
        threads = []
        for thread in [self.thread(self.pid)] if only_main else self.threads.values():
            call, _, ends = self.ends.get(thread.tid, (None, 0, ()))
            is_same = call == thread.call or (call and thread.call.kind == "running")  # as between two tries
            stack, known = self.last_stack(thread), ends if is_same else None
            is_plain = known is None and stack is None and thread.cuda_call is None
            threads.append(
                thread.sample if is_plain else replace(thread.sample, call=thread.call, ends=known, stack=stack)
            )
        return replace(self._sample, threads=tuple(threads), gpu_changes=self.gpu.changes)

    def stack(self, thread: Thread, now: float) -> PythonStack | None:
        """From a recent dump, which is taken again only if this thread has run since."""
        lasts = self.stall_after / 3 if self._stacks or not self._failures else self.stall_after / 8 * 2**self._failures
        stale = thread.ran_at > self._stacks_at or not self._stacks
        if not self._stacks_at or (stale and now - self._stacks_at >= lasts):
            self._dump(now)
        return self.last_stack(thread)

    def last_stack(self, thread: Thread) -> PythonStack | None:
        return self._stacks.get(thread.own_id)

    def is_native(self, thread: Thread, now: float) -> bool:
        """Whether it is a library's thread, of which the interpreter knows nothing."""
        return thread.tid != self.pid and self.stack(thread, now) is None and bool(self._stacks)

    def _identify(self, parent: int) -> None:
        """Again after an exec. One that is exiting has no command line, and stays what it was."""
        before, self._command = self._command, procfs.read(self.pid, "cmdline") or self._command
        if self._command == before:
            return
        command, program = self._command.removesuffix("\0").split("\0"), procfs.link(self.pid, "exe")
        is_python = _IS_PYTHON.fullmatch(os.path.basename(program)) is not None
        role = _role_of(command, procfs.read(parent, "cmdline").removesuffix("\0").split("\0"), is_python)
        rank = launchers.rank_and_size(self.process.variables())
        self._sample = ProcessSample(
            self.pid, parent, job_name(command), (), role, program, is_python, False, self.process.start_ticks, rank
        )

    def _dump(self, now: float) -> None:
        self._stacks_at, self._stacks = now, {}
        for stack in stacks.python_stacks(self.process, _DUMP_S) if self._sample.is_python else ():
            frames = _own_frames(
                [Site(*located(self.pid, (each.file, each.line, each.function))) for each in stack.frames]
            )
            users = [frame for frame in frames[_INNERMOST_FRAMES:] if frame.is_users][:1]
            (thread,) = stack.threads
            # Before Python 3.11 a dump that does not pause the process may lack the threads' ids.
            tid = thread.tid or (self.thread(self.pid).own_id if thread.name == "MainThread" else 0)
            self._stacks[tid] = PythonStack(thread.name, thread.holds_gil, (*frames[:_INNERMOST_FRAMES], *users))
        self._failures = 0 if self._stacks else min(self._failures + 1, 6)


def _role_of(command: list[str], parents: list[str], is_python: bool) -> str:
    """Also "reporter", for a watcher that the job has started, and whose work is none of the job's."""
    match command[1:]:
        case ["-m", "hangsafe_watchdog", "run" | "reporter" as verb, *_]:
            return verb
        case [script, "run", *_] if os.path.basename(script) == "hangsafe":
            return "run"
    text = " ".join(command)
    # A fork server's children keep its command line.
    if _MULTIPROCESSING_SERVICE.search(text) and command != parents:
        return "service"
    return "worker" if "from multiprocess" in text or (is_python and command == parents) else ""


def _own_frames(frames: list[Site]) -> list[Site]:
    """A forked child still has, further out, the frames of the parent that started it."""
    for depth, frame in enumerate(frames):
        if frame.function.endswith("_bootstrap") and frame.file.endswith(
            ("multiprocessing/process.py", "multiprocess/process.py")
        ):
            return frames[: depth + 1]
    return frames
