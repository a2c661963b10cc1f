"""One run of one script under `hangsafe run`, up to its first hang."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hangsafe._base import settings
from hangsafe._diagnosis.report import Report

from ..evidence.procfs import Process, descendants, read
from . import needs, segments
from .catalog import Case

STALL_AFTER_S = 2.0
TIMEOUT_S = 60.0
_POLL_S = 0.05
_GRACE_S = 2.0
_ENDINGS = 20
_OUTPUT_BYTES = 4000


@dataclass
class Outcome:
    report: Report | None  # of the first deadlock or stall
    exit_code: int | None  # None if it was still running
    seconds: float
    output: str  # the end of it

    @property
    def label(self) -> str:
        if self.report:
            return f"{self.report.verdict} {self.report.cause.kind}"
        if self.exit_code is None:
            return "timed out"
        if self.exit_code < 0:
            return f"died of signal {-self.exit_code}"
        return f"exited with {self.exit_code}" if self.exit_code else "finished"

    def fault(self, case: Case) -> str:
        """How this differs from what the case expects. Empty if it does not."""
        report = self.report
        if not case.causes:
            return "" if self.label == "finished" else self.label
        if report is None or report.verdict != case.verdict or report.cause.kind not in case.causes:
            return self.label
        named = {site.line for site in report.cause.sites if os.path.basename(site.file) == case.path.name}
        if absent := [line for line in case.blamed if line not in named]:
            return f"line {absent[0]} is not blamed"
        return next((f"the summary lacks {text!r}" for text in case.says if text not in report.summary), "")


def run(case: Case, cancelled: threading.Event) -> Outcome:
    if cancelled.is_set():
        return Outcome(None, None, 0, "")
    with hanging(case, cancelled) as outcome:
        return outcome


@contextlib.contextmanager
def hanging(case: Case, cancelled: threading.Event, journal_dir: str = "") -> Iterator[Outcome]:
    """A job that has hung stays so inside. With a `journal_dir`, the daemon that watches there sees it."""
    # A GPU can write its markers only into a journal that is in memory.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with _temporary_folder(None) as name, _temporary_folder(memory) as journals:
        folder = Path(name)
        reports, log = folder / "reports", folder / "output"
        started = time.monotonic()
        timeout = case.timeout or (TIMEOUT_S if case.verdict else float("inf"))
        watcher = _start(case, folder, journal_dir or journals, reports, log)
        mapped: set[str] = set()
        try:
            while True:
                if case.launcher == "mpiexec" and not mapped:
                    mapped = segments.mapped_by(each.pid for each in descendants(watcher.pid))
                is_over = has_ended(watcher)  # first, since a report may be its last act
                report, seconds = _first_hang(reports), time.monotonic() - started
                if report or is_over or seconds > timeout or cancelled.wait(_POLL_S):
                    break
            yield (outcome := Outcome(report, None, seconds, ""))
        finally:
            end_watcher(watcher)
            segments.remove(mapped)
        outcome.exit_code, outcome.output = watcher.returncode if is_over else None, _tail(log)


def _temporary_folder(parent: str | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="repro-", dir=parent, ignore_cleanup_errors=True)


def _start(case: Case, folder: Path, journals: str, reports: Path, log: Path) -> subprocess.Popen[bytes]:
    """A case gets a folder and settings of its own. A user's script runs where and how the user would run it."""
    script, directory, variables, stall_after = case.path, None, dict(os.environ), case.stall_after
    if case.verdict:
        # Lines in site-packages are not taken for the user's, so an installed case must run from a copy.
        directory = folder / "case"
        directory.mkdir()
        for path in (case.path, *case.path.parent.glob("_*.py")):
            shutil.copyfile(path, directory / path.name)
        script, stall_after = directory / case.path.name, stall_after or STALL_AFTER_S
        variables = {key: text for key, text in variables.items() if not key.startswith(settings.PREFIX)}
        variables |= {"TMPDIR": str(folder), "OMP_NUM_THREADS": "1"}
    if case.launcher == "mpiexec":
        variables = needs.MPI_VARIABLES | variables
    variables.pop(settings.PREFIX + "LISTEN", None)
    # With journals of its own, a run is not taken for a rank of the next, or for a real hang by the machine's daemon.
    variables |= {settings.PREFIX + "JOURNAL_DIR": journals, "PYTHONUNBUFFERED": "1", **case.variables}

    options = ["--on-hang=report", "--restarts=0", f"--report-dir={reports}"]
    if stall_after:
        options.append(f"--stall-after={stall_after}")
    with log.open("wb") as output:
        return subprocess.Popen(
            [sys.executable, "-m", "hangsafe_watchdog", "run", *options, "--", *needs.command(case, script)],
            cwd=directory,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def has_ended(watcher: subprocess.Popen[bytes]) -> bool:
    """Leaves it unreaped, so that its pid and its process group stay its own."""
    return os.waitid(os.P_PID, watcher.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _first_hang(folder: Path) -> Report | None:
    for path in sorted(folder.glob("*.json"), key=lambda path: path.stat().st_mtime_ns):
        report = Report.from_json(json.loads(path.read_bytes()))
        if report.verdict in ("deadlock", "stalled"):
            return report
    return None


def end_watcher(watcher: subprocess.Popen[bytes]) -> None:
    """The watcher adopts the job's orphans, so it is held still until they are gone. Then it tidies up by itself."""
    for _ in range(_ENDINGS):  # more than one if it had yet to start the job
        if has_ended(watcher):
            break
        os.kill(watcher.pid, signal.SIGSTOP)
        _end_descendants(watcher.pid)
        os.kill(watcher.pid, signal.SIGCONT)
        deadline = time.monotonic() + 10 * _POLL_S
        while not has_ended(watcher) and time.monotonic() < deadline:
            time.sleep(_POLL_S / 5)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(watcher.pid, signal.SIGKILL)  # what a job that ended by itself left in the background
    watcher.wait()


def _end_descendants(root: int) -> None:
    """SIGTERM first, so that launchers and resource trackers remove what they have made."""
    for numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        signalled: set[Process] = set()
        deadline = time.monotonic() + _GRACE_S
        while (left := set(descendants(root))) and time.monotonic() < deadline:
            for process in left - signalled:
                for number in numbers:
                    process.signal(number)
            signalled |= left
            if signal.SIGTERM in numbers and not any(map(_obeys_sigterm, left)):
                break
            time.sleep(_POLL_S)


def _obeys_sigterm(process: Process) -> bool:
    """False for one that blocks the signal, as the watcher's own idle helper does: there is no use in waiting."""
    blocked = re.search(r"SigBlk:\s*(\w+)", read(process.pid, "status"))
    return blocked is not None and not int(blocked[1], 16) >> (signal.SIGTERM - 1) & 1


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _OUTPUT_BYTES, 0))
        return file.read().decode(errors="replace")
