"""Runs a command as if nothing stood between it and its caller.

The job shares this process's files, process group and terminal. Signals sent to this process are passed on, and its
orphans are adopted, so that the whole tree can be found even where a launcher starts new sessions.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import threading

from ..console import UserError
from ..evidence.procfs import Process, descendants, find_child, own_pid

_PR_SET_CHILD_SUBREAPER = 36
_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_FORWARDED = _ENDING | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH, signal.SIGABRT, signal.SIGURG}


class Supervisor:
    """Make it before any other thread, because they must all inherit its signal mask."""

    def __init__(self) -> None:
        self.told_to_end = False
        self._child: Process | None = None
        self._child_pid = 0  # for system calls
        self._witness: _GroupWitness | None = None
        self._child_changed = threading.Event()
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignored it, exit codes would be thrown away
        self._original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})

    def start(self, command: list[str], variables: dict[str, str]) -> Process:
        try:
            pid = self._spawn(command, variables)
        except OSError as error:
            exit_code = 127 if error.errno == errno.ENOENT else 126  # as a shell has it
            advice = f"; did you mean `python {command[0]}`?" if command[0].endswith(".py") else ""
            raise UserError(f"cannot run {command[0]!r}: {error.strerror}{advice}", exit_code) from None
        self._child, self._child_pid = find_child(pid) or Process(pid, 0), pid
        if self._witness is None:
            # After the job, so that a signal which came too early for the job is one that the witness has not seen.
            self._witness = _GroupWitness()
            threading.Thread(target=self._relay_signals, args=(self._witness,), name="signals", daemon=True).start()
        return self._child

    def processes(self) -> list[Process]:
        return descendants(own_pid(), without=self._witness.pid if self._witness else 0)

    def wait(self, seconds: float) -> int | None:
        """The job's exit code as `subprocess` gives it, or None if it is still running."""
        self._child_changed.wait(seconds)
        self._child_changed.clear()
        exit_code = None
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == self._child_pid:
                    exit_code = os.waitstatus_to_exitcode(reaped[1])
        return exit_code

    def close(self) -> None:
        if self._witness:
            self._witness.close()

    def _spawn(self, command: list[str], variables: dict[str, str]) -> int:
        # Python ignores these two signals for itself, and a child would inherit that.
        defaults = [signal.SIGPIPE, signal.SIGXFSZ]
        try:
            return os.posix_spawnp(command[0], command, variables, setsigmask=self._original_mask, setsigdef=defaults)
        except OSError as error:
            script = shutil.which(command[0]) if error.errno == errno.ENOEXEC else None
            if script is None or not _may_be_a_shell_script(script):
                raise
        # Shells, `env` and `git bisect run` all give a script with no #! line to sh.
        return self._spawn(["/bin/sh", "--", script, *command[1:]], variables)

    def _relay_signals(self, witness: _GroupWitness) -> None:
        while True:
            number = signal.sigwait({*_FORWARDED, signal.SIGCHLD})
            if number == signal.SIGCHLD:
                self._child_changed.set()
                continue
            self.told_to_end |= number in _ENDING and signal.getsignal(number) != signal.SIG_IGN  # as under nohup
            reached_the_job = witness.also_got(number) and self._child_is_in_our_group()
            if self._child and not reached_the_job:
                self._child.signal(number)

    def _child_is_in_our_group(self) -> bool:
        with contextlib.suppress(ProcessLookupError):
            return self._child is not None and os.getpgid(self._child_pid) == os.getpgrp()
        return False


def _may_be_a_shell_script(path: str) -> bool:
    with open(path, "rb") as file:
        return not path.endswith(".py") and b"\0" not in file.readline(256)


def exit_like(exit_code: int) -> int:
    """Dies of the signal that ended the job, if one did: a shell loop stops on Ctrl-C only then."""
    if exit_code >= 0:
        return exit_code
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(-exit_code, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {-exit_code})
    signal.raise_signal(-exit_code)
    return 128 - exit_code  # process 1 of a container is immune


class _GroupWitness:
    """Tells a signal to the whole process group, such as Ctrl-C, from one to this process alone.

    The kernel does not say which it was, and the job must not get it twice. So an idle process in the same group keeps
    the signals blocked, and answers whether it has one pending.
    """

    _PROGRAM = (
        "import os, signal\n"
        "while asked := os.read(0, 1):\n"
        "    os.write(1, b'y' if signal.sigtimedwait(asked, 0.02) else b'n')"
    )

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-ISc", self._PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
        )
        self.pid = (find_child(self._process.pid) or self._process).pid

    def also_got(self, number: int) -> bool:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(bytes([number]))
            answered, _, _ = select.select([self._process.stdout], [], [], 5)
            return bool(answered) and self._process.stdout.read(64).endswith(b"y")
        except OSError:
            return False

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
