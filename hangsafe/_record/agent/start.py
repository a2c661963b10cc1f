"""Turns the agent on, and keeps it on in forked children."""

from __future__ import annotations

import _thread
import os
import sys
import time

from hangsafe import _native
from hangsafe._base import settings
from hangsafe._base.notices import say_once
from hangsafe._native import agent as native
from hangsafe._record import runtime
from hangsafe._record.agent import enders, parties, timers, turns, waits
from hangsafe._record.agent.imports import when_imported
from hangsafe._record.agent.wrapping import PACKAGE, STANDARD_LIBRARY, guarded, unseen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

NEWEST_PYTHON = (3, 13)

# Once the module on the left is imported, it is passed to this function of this module of the agent.
HOOKS = {
    "threading": ("agent.threads", "install"),
    "queue": ("agent.threads", "install_queues"),
    "concurrent.futures.thread": ("agent.futures", "install_threads"),
    "concurrent.futures.process": ("agent.futures", "install_processes"),
    "multiprocessing.process": ("agent.processes", "install_process"),
    "multiprocessing.popen_fork": ("agent.processes", "install_popen"),
    "multiprocessing.popen_forkserver": ("agent.processes", "install_popen"),
    "multiprocessing.synchronize": ("agent.processes", "install_synchronize"),
    "multiprocessing.pool": ("agent.processes", "install_pool"),
    "multiprocessing.queues": ("agent.processes", "install_queues"),
    "multiprocessing.managers": ("agent.managers", "install"),
    "asyncio.selector_events": ("agent.tasks", "install"),
    "torch.distributed.distributed_c10d": ("adapters.torch_collectives", "install"),
    "torch.utils.data.dataloader": ("adapters.torch_loader", "install"),
    "torch.optim.optimizer": ("adapters.torch_steps", "install"),
    "mpi4py.MPI": ("adapters.mpi", "install"),
}

# By module, the functions that wait on descriptors, with their types.
PAUSES: dict[str, Callable[[Any], list[tuple[object, str]]]] = {
    "select": lambda module: [(module, "select"), (type(module.poll()), "poll")],
    "_socket": lambda module: [(module.socket, name) for name in ("recv", "recv_into", "recvfrom", "_accept")],
    "_ssl": lambda module: [(module._SSLSocket, "read")],
}

_started = False


def start_with_interpreter() -> None:
    arguments = sys.orig_argv[1:]
    is_watcher = "hangsafe_watchdog" in arguments[:3] or "hangsafe" in map(os.path.basename, arguments[:1])
    if not is_watcher:
        start()


def start() -> bool:
    """Whether this call turned it on."""
    global _started
    if _started:
        return False
    _started = True
    if sys.version_info[:2] > NEWEST_PYTHON or "t" in sys.abiflags:
        say_once(f"the agent does not know Python {sys.version.split()[0]}, so this job is only watched from outside.")
        return False

    arguments = sys.orig_argv[1:]
    runtime.small_journal = any(word.startswith("from multiprocessing.") for word in arguments)
    runtime.lazy_watchdog = bool(settings.current().watcher)
    runtime.start()
    callbacks = unseen(waits.describe), unseen(turns.as_agent, enders.survey), unseen(turns.end_turn)
    native.start(*callbacks, waits.slice_seconds(), _native.site, [PACKAGE, STANDARD_LIBRARY])
    native.take_over_sleep(time)
    native.take_over_locks(_thread.LockType, _thread.RLock)
    parties.enter("MainThread" if native.is_main_thread() else f"thread-{_thread.get_native_id()}")
    parties.announce_process()
    timers.install()
    os.register_at_fork(after_in_child=_after_fork)

    when_imported("_queue", lambda module: native.take_over_simple_queue(module.SimpleQueue))
    for name in PAUSES:
        when_imported(name, _take_over_pauses)
    for name, (module, function) in HOOKS.items():
        when_imported(name, _hook(module, function))
    return True


def _hook(module: str, function: str) -> Callable[[ModuleType], object]:
    return lambda imported: getattr(__import__(f"hangsafe._record.{module}", fromlist=[function]), function)(imported)


def _take_over_pauses(module: ModuleType) -> None:
    for owner, name in PAUSES[module.__name__](module):
        native.take_over_pause(owner, name)


def _after_fork() -> None:
    caller = sys._getframe().f_back
    if caller is None or caller.f_code.co_name != "_execute_child":  # subprocess is about to exec.
        guarded(_start_in_child)


def _start_in_child() -> None:
    runtime.start()
    parties.after_fork()
    enders.after_fork()
    turns.after_fork()
    timers.record_signals()
    if processes := sys.modules.get("hangsafe._record.agent.processes"):
        processes.after_fork()
