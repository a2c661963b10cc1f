"""Forks a fresh copy of the interpreter for each run, so that start-up and heavy imports are paid for once.

Each byte that comes on the socket asks for a run. The answers are two lines: its pid, and then its exit code.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import gc
import os
import sys
import time

from hangsafe._explore import _scheduler as scheduler

_TIDY_WITHIN_S = 0.5


def serve(socket: int, preload: list[str]) -> None:
    """Returns only in a child. The first line sent says whether the runs would be independent of one another."""
    scheduler.die_with_parent()
    scheduler.adopt_orphans()
    os.write(socket, b"%d\n" % _import_harmlessly(preload))
    gc.freeze()  # A child's collections would otherwise copy every page.
    while os.read(socket, 1):
        sys.stdout.flush()
        if not (pid := os.fork()):
            os.close(socket)
            os.setpgid(0, 0)
            scheduler.die_with_parent()
            return
        os.setpgid(pid, pid)
        os.write(socket, b"%d\n" % pid)
        status = os.waitpid(pid, 0)[1]
        _end_group(pid)
        os.write(socket, b"%d\n" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def _import_harmlessly(modules: list[str]) -> bool:
    """False if that started a thread, which a child would lack, or opened a file, which all children would share."""
    before = _thread._count(), len(os.listdir("/proc/self/fd"))
    for name in modules:
        try:
            __import__(name)
        except Exception:
            continue  # It needs something that the program does first, and is imported then.
    threading = sys.modules.get("threading")
    is_alone = threading is None or threading.active_count() == 1
    return not modules or (is_alone and before == (_thread._count(), len(os.listdir("/proc/self/fd"))))


def _end_group(group: int) -> None:
    """SIGTERM first, so that multiprocessing's resource tracker removes what the run left behind."""
    try:
        os.killpg(group, _signal.SIGTERM)
        deadline = time.monotonic() + _TIDY_WITHIN_S
        while True:
            if not os.waitpid(-group, os.WNOHANG)[0]:
                time.sleep(0.002)
            if time.monotonic() > deadline:
                os.killpg(group, _signal.SIGKILL)
    except (ProcessLookupError, ChildProcessError):
        return
