"""One run from scratch under `hangsafe run`. At its hang the scheduler lets go, and the ordinary watcher judges it."""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hangsafe._diagnosis.report import Report

from ..repro.trial import end_watcher, has_ended
from ..respond.report_files import decoded
from .plans import Plan, Program, Run, end_of_output

_HANGSAFE = [sys.executable, "-m", "hangsafe_watchdog"]
_LOOK_EVERY_S = 0.02
_REPORT_TAKES_S = 1.5
_STDOUT, _STDERR = 1, 2


@dataclass
class Watched:
    run: Run | None  # None if the scheduler neither finished nor gave up.
    report: Report | None  # None if the program ended.
    pid: int
    exit_code: int | None
    output: str

    @property
    def is_hung(self) -> bool:
        return self.report is not None and self.report.verdict in ("deadlock", "stalled")


class Watch:
    def __init__(self, folder: Path, watcher: subprocess.Popen[bytes], stall_after: float, timeout: float) -> None:
        self._deadline = time.monotonic() + timeout
        self._folder, self._watcher, self._stall_after = folder, watcher, stall_after
        self._early: set[Path] = set()

    def outcome(self, cancelled: threading.Event | None = None, settles: bool = True) -> Watched:
        """Waits for the program's end or a hang. If it `settles`, a while after the scheduler gave up is enough too."""
        run, gave_up_at = None, None
        while not (cancelled and cancelled.is_set()) and time.monotonic() < self._deadline:
            ended = has_ended(self._watcher)
            reports = set((self._folder / "reports").glob("*.json")) - self._early
            if gave_up_at is None and (run := Run.read(self._folder)) and run.gave_up:
                gave_up_at = time.monotonic()
            if ended:
                return self._watched(run, None, self._exit_code())
            for path in sorted(reports):
                report = decoded(path.read_bytes())
                # Until the scheduler gives up, a wait may be long only because of the scheduler.
                if gave_up_at and report.verdict in ("deadlock", "stalled"):
                    return self._watched(run, report)
                if report.verdict != "deadlock":
                    self._early.add(path)
            is_due = gave_up_at and time.monotonic() > gave_up_at + self._stall_after + _REPORT_TAKES_S
            if settles and is_due and (dumped := self._dump()) and not has_ended(self._watcher):
                return self._watched(run, dumped)
            time.sleep(_LOOK_EVERY_S)
        return self._watched(run, None)

    def _exit_code(self) -> int:
        status = os.waitid(os.P_PID, self._watcher.pid, os.WEXITED | os.WNOWAIT)
        assert status is not None
        return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status

    def _pid(self) -> int:
        path = self._folder / "pid"
        return int(path.read_text() or 0) if path.exists() else 0

    def _dump(self) -> Report | None:
        """`run` reports an incident only once, and nothing of a program that looks busy."""
        command = [*_HANGSAFE, "dump", "--json", f"--stall-after={self._stall_after}", str(self._pid())]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        report = None if done.returncode else decoded(done.stdout)
        return report if report and report.verdict != "exited" else None

    def _watched(self, run: Run | None, report: Report | None, exit_code: int | None = None) -> Watched:
        return Watched(run, report, self._pid(), exit_code, end_of_output(self._folder / "output"))


@contextlib.contextmanager
def watch(
    program: Program, plan: Plan, stall_after: float, shows_output: bool = False, timeout: float = math.inf
) -> Iterator[Watch]:
    """Leaving the block ends the program."""
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with (
        tempfile.TemporaryDirectory(prefix="hangsafe-replay-", ignore_cleanup_errors=True) as name,
        tempfile.TemporaryDirectory(prefix="hangsafe-replay-", dir=memory, ignore_cleanup_errors=True) as journals,
        contextlib.ExitStack() as stack,
    ):
        folder = Path(name)
        # The watcher's own words go to a file, since its report lacks the schedule.
        streams = {number: os.dup(number) for number in (_STDOUT, _STDERR) if shows_output}
        for copy in streams.values():
            stack.callback(os.close, copy)
        variables = program.prepare(folder, streams=streams) | {"HANGSAFE_JOURNAL_DIR": journals}
        variables.pop("HANGSAFE_WATCHER", None)
        replace(plan, lets_go=True).write(folder)
        options = ["--on-hang=report", f"--stall-after={stall_after}", f"--report-dir={folder / 'reports'}"]
        output = stack.enter_context((folder / "output").open("wb"))
        watcher = subprocess.Popen(
            [*_HANGSAFE, "run", *options, "--", *program.command],
            cwd=program.directory,
            env=variables | {"PYTHONUNBUFFERED": "1"},
            stdin=None if shows_output else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=list(streams.values()),
            start_new_session=True,
        )
        stack.callback(end_watcher, watcher)
        yield Watch(folder, watcher, stall_after, timeout)
