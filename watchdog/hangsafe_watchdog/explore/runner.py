"""Runs a program under one plan after another, through a process that forks for each (hangsafe/_explore/serving.py)."""

from __future__ import annotations

import contextlib
import fcntl
import marshal
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from ..console import UserError
from .plans import Plan, Program, Run, end_of_output

_LOOK_EVERY_S = 0.05


class Stopped(Exception):
    """The time is up, or another runner has found something."""


class Until:
    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self.cancelled = threading.Event()

    def check(self) -> None:
        if self.cancelled.is_set() or time.monotonic() > self._deadline:
            raise Stopped


class Runner:
    """Its process ends with the thread that made it, if `close` has not ended it before."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._is_ready = False
        self._unread = 1  # Lines that answer no run.
        self._received = b""
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hangsafe-explore-")))
            # Only in memory can a GPU write to a journal.
            memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            self._journals = stack.enter_context(tempfile.TemporaryDirectory(prefix="hangsafe-explore-", dir=memory))
            self._socket, theirs = map(stack.enter_context, socket.socketpair())
            self._output = stack.enter_context((self._folder / "output").open("ab"))
            # A program that uses hangsafe would report its own deadlocks, unless a watcher holds this.
            watcher = stack.enter_context((self._folder / "watcher").open("w"))
            fcntl.flock(watcher, fcntl.LOCK_EX)
            variables = program.prepare(self._folder, socket=theirs.fileno())
            variables |= {"HANGSAFE_WATCHER": watcher.name, "HANGSAFE_JOURNAL_DIR": self._journals}
            self._process = self._start(variables | {"HANGSAFE_ON_HANG": "report"}, theirs.fileno())
            theirs.close()
            stack.callback(self._end_process)
            self.close = stack.pop_all().close

    def _start(self, variables: dict[str, str], inherited: int) -> subprocess.Popen[bytes]:
        command = self._program.command
        try:
            return subprocess.Popen(
                command,
                cwd=self._program.directory,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[inherited],
                start_new_session=True,
            )
        except OSError as error:
            advice = f"; did you mean `python {command[0]}`?" if command[0].endswith(".py") else ""
            raise UserError(f"cannot run {command[0]!r}: {error.strerror}{advice}") from None

    def _end_process(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def import_ahead(self, modules: list[str]) -> None:
        """Does not wait, so that several runners can import at once."""
        (self._folder / "modules").write_bytes(marshal.dumps(modules))
        with contextlib.suppress(BrokenPipeError):  # The next read says why.
            self._socket.sendall(b"i")
        self._unread += 1

    def await_ready(self, until: Until) -> bool:
        """False if what it has just imported ahead would tie its runs to one another."""
        is_independent = True
        while self._unread:
            is_independent = bool(self._receive(until))
            self._is_ready, self._unread = True, self._unread - 1
        return is_independent

    def run(self, plan: Plan, until: Until) -> Run:
        self.await_ready(until)
        until.check()
        plan.write(self._folder)
        self._output.truncate(0)
        began = time.monotonic()
        self._socket.sendall(b"r")
        pid = self._receive(None)
        try:
            exit_code = self._receive(until)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            self._receive(None)
            raise
        self._check_is_alone()
        run = Run.read(self._folder) or Run()
        run.exit_code, run.seconds = exit_code, time.monotonic() - began
        if run.failure:
            run.output = end_of_output(self._folder / "output")
        for left in os.scandir(self._journals):
            shutil.rmtree(left, ignore_errors=True) if left.is_dir() else os.unlink(left)
        return run

    def survey(self) -> dict[str, Any] | None:
        """See hangsafe/_explore/survey.py. None unless a run that was asked for it has finished."""
        path = self._folder / "survey"
        return marshal.loads(path.read_bytes()) if path.exists() else None

    def _receive(self, until: Until | None) -> int:
        while b"\n" not in self._received:
            if until:
                until.check()
            if not select.select([self._socket], [], [], _LOOK_EVERY_S)[0]:
                continue
            if not (data := self._socket.recv(64)):
                self._check_is_alone()
                raise UserError(self._why_it_ended())
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        return int(line)

    def _check_is_alone(self) -> None:
        if (self._folder / "crowded").exists():
            raise UserError("the command starts several Pythons, and the scheduler controls one. Explore a single rank")

    def _why_it_ended(self) -> str:
        last_line = end_of_output(self._folder / "output").rpartition("\n")[2]
        said = f" It said: {last_line}" if last_line else ""
        if self._is_ready:
            return f"the process that starts the runs has ended.{said}"
        return (
            f"{self._program.command[0]} ended without coming under the scheduler. The command must start a Python "
            f"that has hangsafe installed, without -E, -I or -S.{said}"
        )
