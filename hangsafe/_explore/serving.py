"""Forks a fresh copy of the interpreter for each run, so that start-up and heavy imports are paid for once.

It writes a line to the socket when it is ready, and then answers bytes. `r` asks for a run, and gets two lines: the
pid, and then the exit code. `i` has it import modules ahead, and gets 1 if that leaves runs independent of one another.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import gc
import os
import sys
import time

from hangsafe._explore import _scheduler as scheduler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_TIDY_WITHIN_S = 0.5

_inherited: list[str] = []  # The modules that every run starts with.


def serve(socket: int, modules: Callable[[], list[str]]) -> None:
    """Returns only in a child."""
    scheduler.die_with_parent()
    scheduler.adopt_orphans()
    _freeze()
    os.write(socket, b"1\n")
    while request := os.read(socket, 1):
        if request == b"i":
            os.write(socket, b"%d\n" % _import_harmlessly(modules()))
            _freeze()
            continue
        sys.stdout.flush()
        if not (pid := os.fork()):
            os.close(socket)
            os.setpgid(0, 0)
            scheduler.die_with_parent()
            _thaw_main()
            return
        os.setpgid(pid, pid)
        os.write(socket, b"%d\n" % pid)
        status = os.waitpid(pid, 0)[1]
        _end_group(pid)
        os.write(socket, b"%d\n" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def _freeze() -> None:
    _inherited[:] = sys.modules.keys() - {"__main__", "builtins", "sys"}
    immortal: list[object] = [sys.modules[name] for name in _inherited]
    immortal.append(immortal)  # A frozen cycle is never freed.
    gc.freeze()  # A child's collections would otherwise copy every page.


def _thaw_main() -> None:
    """The script's globals must be collected at its end, which runs their finalizers and flushes their files."""
    main = type(sys)("__main__")
    vars(main).update(vars(sys.modules["__main__"]))
    sys.modules["__main__"] = main


def spare_inherited_modules() -> None:
    """For the end of a run. The interpreter clears each module that it still lists, which costs more than most runs."""
    for name in _inherited:
        sys.modules.pop(name, None)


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
    return is_alone and before == (_thread._count(), len(os.listdir("/proc/self/fd")))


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
