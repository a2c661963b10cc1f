"""Python and native stacks, by py-spy. It can block or fail, and a report never waits long for it."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from hangsafe._diagnosis.report import Frame, Stack, Thread
from hangsafe._diagnosis.vocabulary import listed

from . import procfs
from .outside import memory
from .procfs import Process

DEADLINE_S = 10.0
MAX_PROCESSES = 32
MAX_FRAMES = 200
_AT_ONCE = 8

# Found now, because sysconfig's first call is not safe from several threads at once.
_SCRIPT_FOLDERS = [
    sysconfig.get_path("scripts"),
    os.path.dirname(sys.executable),
    sysconfig.get_path("scripts", "posix_user"),
]

_REFUSED = re.compile(r"permission denied|operation not permitted|EPERM|EACCES", re.IGNORECASE)
_NO_INTERPRETER = "Failed to find python version"
HOW_TO_ALLOW = (
    "ptrace was refused. To allow it, give the container `--cap-add SYS_PTRACE`, run the watcher as the job's user or "
    "as root, or set `sysctl kernel.yama.ptrace_scope=0`"
)


class _DumpError(Exception):
    pass


@dataclass
class Dumps:
    stacks: list[Stack] = field(default_factory=list)  # one for each thread
    notes: list[str] = field(default_factory=list)


def collect(involved: list[Process], others: list[Process], paused: list[Process]) -> Dumps:
    """Only the `paused` get native frames. The `others` may not be Python at all, so a failure there gets no note."""
    deadline = time.monotonic() + DEADLINE_S
    processes = [*involved, *(process for process in others if _runs_python(process))][:MAX_PROCESSES]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        results = list(pool.map(lambda each: _dump(each, each in paused, deadline), processes))
    pids_by_problem: dict[tuple[str, str], list[str]] = {}
    for process, (stacks, problem) in zip(processes, results, strict=True):
        # Another program is still tried, since it may embed Python.
        is_other_program = _NO_INTERPRETER in problem and not _runs_python(process)
        if problem and process in involved and not is_other_program:
            missing = "native stacks" if stacks else "stacks"
            pids_by_problem.setdefault((missing, problem), []).append(str(process.pid))
    notes = [f"no {what} for pid {listed(pids)}: {why}." for (what, why), pids in pids_by_problem.items()]
    return Dumps([stack for stacks, _ in results for stack in stacks], notes)


def python_stacks(process: Process, seconds: float = 2.0) -> list[Stack]:
    """Without pausing the process. Empty if they cannot be had."""
    return _dump(process, False, time.monotonic() + seconds)[0]


def native_stacks(process: Process, seconds: float = 4.0) -> list[Stack]:
    """Pauses the process. Falls back on Python frames alone."""
    return _dump(process, True, time.monotonic() + seconds)[0]


def sampled_native_frames(process: Process, tids: Iterable[int]) -> list[list[Frame]]:
    """The distinct stacks of one busy thread over a second. For when a single dump caught it in the vDSO."""
    options = [
        "record",
        "--native",
        "--threads",
        "--duration=1",
        "--rate=200",
        "--format=speedscope",
        "--full-filenames",
    ]
    try:
        output = _run_py_spy(process, [*options, "--output=/dev/stderr"], DEADLINE_S).stderr
        profile, _ = json.JSONDecoder().raw_decode(output, output.index('{"'))
        frames = [
            Frame(each["name"], each["file"], each["line"], native=not each["file"].endswith(".py"))
            for each in profile["shared"]["frames"]
        ]
        names = tuple(f"Thread {tid} " for tid in tids)
        threads = [each for each in profile["profiles"] if each["name"].startswith(names)]
        samples = {tuple(sample) for thread in threads for sample in thread["samples"]}
        return [[frames[at] for at in reversed(sample)] for sample in samples]
    except (_DumpError, ValueError, LookupError, TypeError):
        return []


def folded(stacks: list[Stack]) -> list[Stack]:
    """One entry for each distinct stack, with all its threads."""
    threads: dict[tuple[Frame, ...], list[Thread]] = {}
    for stack in stacks:
        threads.setdefault(tuple(stack.frames), []).extend(stack.threads)
    return [Stack(sharing, list(frames)) for frames, sharing in threads.items()]


def find_py_spy() -> str | None:
    """The one installed with hangsafe comes first, and is found even if its venv is not activated."""
    return shutil.which("py-spy", path=os.pathsep.join([*_SCRIPT_FOLDERS, *os.get_exec_path()]))


def _runs_python(process: Process) -> bool:
    return "python" in os.path.basename(procfs.link(process.pid, "exe"))


def _dump(process: Process, native: bool, deadline: float) -> tuple[list[Stack], str]:
    """The stacks, and what went wrong, if anything."""
    problem = ""
    if native:
        try:
            # Leave time for the second way, which also works on a process that is stopped or already traced.
            return _py_spy(process, "--native", (deadline - time.monotonic()) * 0.7), ""
        except _DumpError as error:
            problem = str(error)
    try:
        return _py_spy(process, "--nonblocking", deadline - time.monotonic()), problem
    except _DumpError as error:
        return [], str(error)


def _py_spy(process: Process, mode: str, seconds: float) -> list[Stack]:
    output = _run_py_spy(process, ["dump", "--json", mode], seconds).stdout
    try:
        return [_stack(process.pid, thread) for thread in json.loads(output)]
    except (ValueError, KeyError, TypeError) as error:
        raise _DumpError(f"py-spy's output was not understood: {error!r}") from None


def _run_py_spy(process: Process, options: list[str], seconds: float) -> subprocess.CompletedProcess[str]:
    before, program, pauses = process.now(), find_py_spy(), "--native" in options
    if before is None:
        raise _DumpError("the process has ended")
    if program is None:
        raise _DumpError("py-spy was not found; install it with `pip install py-spy`")
    if not procfs.is_native():
        raise _DumpError("py-spy needs a /proc of this PID namespace's own, as `unshare --mount-proc` gives")
    if pauses and before.state == procfs.PAUSED:
        raise _DumpError("another py-spy is reading it")
    if pauses and before.state in "Tt":
        raise _DumpError("the process is stopped by a signal or a debugger")
    try:
        # In a session of its own, so that Ctrl-C cannot end it while it has the job paused.
        child = subprocess.Popen(
            [program, *options, "--pid", str(process.pid)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            errors="replace",
        )
    except OSError as error:
        raise _DumpError(f"py-spy could not be started: {error.strerror}") from None
    try:
        output, complaint = child.communicate(timeout=max(seconds, 0))
    except subprocess.TimeoutExpired:
        _abandon(child)
        raise _DumpError("py-spy did not answer in time") from None
    finally:
        if pauses and child.returncode != 0:
            process.signal(signal.SIGCONT)  # a py-spy that did not finish can leave its target stopped

    if child.returncode != 0:
        if process.now() is None:
            raise _DumpError("the process has ended")
        if _REFUSED.search(complaint):
            raise _DumpError(HOW_TO_ALLOW)
        raise _DumpError(f"py-spy failed: {complaint.strip().partition(chr(10))[0][:200] or child.returncode}")
    return subprocess.CompletedProcess(child.args, 0, output, complaint)


def _abandon(child: subprocess.Popen[str]) -> None:
    """Does not wait for long: reading the memory of a process that is stuck in a driver can be unkillable."""
    child.kill()
    try:
        child.communicate(timeout=1)
    except subprocess.TimeoutExpired:
        pass


def _stack(pid: int, thread: dict[str, Any]) -> Stack:
    tid = thread["os_thread_id"] or memory.thread_id(pid, thread["thread_id"])
    name = thread["thread_name"] or ("MainThread" if tid == pid else f"thread {tid or thread['thread_id']}")
    frames = [
        Frame(frame["name"], frame["filename"], frame["line"], native=frame["module"] is not None)
        for frame in thread["frames"][:MAX_FRAMES]
    ]
    return Stack([Thread(pid, tid, name, thread["owns_gil"])], frames)
