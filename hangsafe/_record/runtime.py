"""The life of a process's journal and watchdog thread: start-up, fork and exit.

The native module calls `start` the first time that anything is recorded. This module loads no NumPy.
"""

from __future__ import annotations

import atexit
import os
import sys

from hangsafe import _native
from hangsafe._base import settings
from hangsafe._base.notices import say_once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

MULTIPROCESSING = ("multiprocessing", "multiprocess")

# The agent sets these before the start. One more thread would change a plain program: os.fork would warn, for one.
lazy_watchdog = False  # Start the thread only once hangsafe's own waits are used.
small_journal = False

_forked_from: int | None = None
_exit_steps: list[Callable[[], None]] = []


def start() -> None:
    """Open this process's journal and start its watchdog thread, unless that has been done."""
    if _native.started():
        return
    options = settings.current()
    if "NCCL_SET_THREAD_NAME" not in os.environ:
        os.putenv("NCCL_SET_THREAD_NAME", "1")  # Only their names tell NCCL's spinning threads from ones that work.
    pid, _, namespace = os.environ.get(settings.TRACER, "").partition(" ")
    if pid.isdecimal() and namespace == _pid_namespace():
        _native.allow_tracer(int(pid))  # Under Yama, the py-spy that the watcher starts needs this consent.
    package = _package_that_started_it()
    problem = _native.start(
        directory=os.fsencode(options.journal_dir),
        small=small_journal or bool(package) or _forked_from is not None,
        stall_after=options.stall_after,
        raise_deadlocks=options.on_hang == "raise",
        watcher_lock=os.fsencode(options.watcher or ""),
        reporter=[os.fsencode(word) for word in _reporter_command(options)],
        lazy_watchdog=lazy_watchdog,
    )
    if problem:
        say_once(
            f"{problem}. Deadlocks still raise, but no watcher can see this process. "
            "Set HANGSAFE_JOURNAL_DIR to a private folder with more room."
        )
    if _forked_from is not None:
        _native.note("fork", f"forked from pid {_forked_from}")
    if package:
        # Such a child may end with os._exit, which runs neither Python's exit handlers nor C's.
        __import__(f"{package}.util").util.Finalize(None, finish_child, exitpriority=-100)


def expect_wait(label: str, seconds: float) -> _native.Span:
    """`with expect_wait("dataset download", seconds=900):` reports no stall at or behind this thread for that long.

    A proven deadlock is still reported at once.
    """
    if not isinstance(label, str):
        raise TypeError(f"expect_wait: label must be a str, not {type(label).__name__}")
    if not isinstance(seconds, (int, float)):
        raise TypeError(f"expect_wait: seconds must be a number, not {type(seconds).__name__}")
    if not seconds >= 0:
        raise ValueError(f"expect_wait: seconds must be 0 or more, not {seconds}")
    return _native.expect(label, seconds)


def count_step() -> None:
    """Count one optimizer step, for hangsafe_steps_total."""
    _native.count_step()


def at_exit(step: Callable[[], None]) -> None:
    """Run `step` as the process exits, a multiprocessing child too, while the watchdog thread still runs."""
    _exit_steps.append(step)
    atexit.register(step)


def finish_child() -> None:
    """Do what exit handlers would, in a child that is about to call os._exit."""
    for step in reversed(_exit_steps):
        step()
    _native.stop()


def warn(message: str) -> None:
    if sys.stderr is not None:
        print(f"hangsafe: {message}", file=sys.stderr, flush=True)


def _pid_namespace() -> str | None:
    try:
        return str(os.stat("/proc/self/ns/pid").st_ino)
    except OSError:
        return None


def _package_that_started_it() -> str:
    modules = {package: sys.modules.get(f"{package}.process") for package in MULTIPROCESSING}
    return next((package for package, module in modules.items() if module and module.parent_process()), "")


def _reporter_command(options: settings.Settings) -> list[str]:
    if not sys.executable or getattr(sys, "frozen", False):
        return []
    return [
        *(sys.executable, "-m", "hangsafe_watchdog", "reporter"),
        *("--stall-after", str(options.stall_after)),
        *("--on-hang", options.on_hang),
        *("--kill-after", str(options.kill_after)),
        *("--report-dir", options.report_dir),
    ]


def _after_fork() -> None:
    global _forked_from
    _forked_from = os.getppid()


os.register_at_fork(after_in_child=_after_fork)
