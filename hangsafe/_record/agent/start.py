"""Turns the agent on, and keeps it on in forked children."""

from __future__ import annotations

import _thread
import os
import sys
import time

from hangsafe import _native
from hangsafe._base import settings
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

# Once the module on the left is imported, it is passed to this function of this module of the agent.
HOOKS = {
    "threading": ("agent.threads", "install"),
    "queue": ("agent.threads", "install_queues"),
    "concurrent.futures.thread": ("agent.futures", "install_threads"),
    "concurrent.futures.process": ("agent.futures", "install_processes"),
    **{
        f"{package}.{module}": hook
        for package in runtime.MULTIPROCESSING
        for module, hook in {
            "process": ("agent.processes", "install_process"),
            "popen_fork": ("agent.processes", "install_popen"),
            "popen_forkserver": ("agent.processes", "install_popen"),
            "synchronize": ("agent.processes", "install_synchronize"),
            "pool": ("agent.processes", "install_pool"),
            "queues": ("agent.processes", "install_queues"),
            "managers": ("agent.managers", "install"),
        }.items()
    },
    "socket": ("agent.addresses", "install_sockets"),
    "asyncio.selector_events": ("agent.tasks", "install"),
    "torch.distributed.distributed_c10d": ("adapters.torch_collectives", "install"),
    "torch.utils.data.dataloader": ("adapters.torch_loader", "install"),
    "torch.optim.optimizer": ("adapters.torch_steps", "install"),
    "mpi4py.MPI": ("adapters.mpi", "install"),
    "jax._src.distributed": ("adapters.jax", "install_distributed"),
    "jax.experimental.multihost_utils": ("adapters.jax", "install_multihost"),
    "socketserver": ("adapters.socketserver", "install"),
    "http.server": ("adapters.socketserver", "install_http"),
    "gunicorn.arbiter": ("adapters.gunicorn", "install_master"),
    "gunicorn.workers.base": ("adapters.gunicorn", "install_workers"),
    "gunicorn.workers.sync": ("adapters.gunicorn", "install_sync"),
    "gunicorn.workers.gthread": ("adapters.gunicorn", "install_threads"),
    "gunicorn.http.wsgi": ("adapters.gunicorn", "install_responses"),
    "gunicorn.asgi.protocol": ("adapters.gunicorn", "install_asgi"),
    "uvicorn.server": ("adapters.uvicorn", "install_server"),
    "uvicorn.supervisors": ("adapters.uvicorn", "install_supervisors"),
    **{
        f"uvicorn.protocols.http.{name}_impl": ("adapters.uvicorn", "install_protocol")
        for name in ("h11", "httptools", "zttp", "zttp_h2")
    },
    "uvloop": ("adapters.uvloop", "install"),
    "filelock": ("adapters.filelock", "install"),
    "zmq.sugar.socket": ("adapters.zmq", "install_sockets"),
    "zmq.sugar.poll": ("adapters.zmq", "install_polls"),
    "apscheduler.schedulers.base": ("adapters.apscheduler", "install_base"),
    "apscheduler.schedulers.blocking": ("adapters.apscheduler", "install_blocking"),
    "apscheduler.executors.base": ("adapters.apscheduler", "install_jobs"),
    "grpc._server": ("adapters.grpc", "install_server"),
    "grpc.aio._server": ("adapters.grpc", "install_async_server"),
    "grpc._channel": ("adapters.grpc", "install_client"),
    "ray._private.worker": ("adapters.ray", "install_worker"),
    "ray._private.function_manager": ("adapters.ray", "install_functions"),
    "ray.train.v2._internal.execution.worker_group.thread_runner": ("adapters.ray", "install_train"),
    "distributed.utils": ("adapters.dask", "install_sync"),
    "distributed.core": ("adapters.dask", "install_core"),
    "distributed.client": ("adapters.dask", "install_client"),
    "distributed.worker": ("adapters.dask", "install_worker"),
    "ipykernel.kernelapp": ("adapters.jupyter", "install_app"),
    "ipykernel.kernelbase": ("adapters.jupyter", "install_kernel"),
    "ipykernel.zmqshell": ("adapters.jupyter", "install_shell"),
    "ipykernel.compiler": ("adapters.jupyter", "install_compiler"),
    "nbclient.client": ("adapters.jupyter", "install_client"),
}

# By module, the functions that yield or wait on descriptors, with their types.
PAUSES: dict[str, Callable[[Any], list[tuple[object, str]]]] = {
    "posix": lambda module: [(module, "sched_yield")],
    "select": lambda module: [(module, "select"), (type(module.poll()), "poll")],
    "_socket": lambda module: [(module.socket, name) for name in ("recv", "recv_into", "recvfrom", "_accept")],
    "_ssl": lambda module: [(module._SSLSocket, "read")],
}

_started = False


def start() -> bool:
    """Whether this call turned it on."""
    global _started
    if _started:
        return False
    _started = True
    arguments = sys.orig_argv[1:]
    runtime.small_journal = any(word.startswith("from multiprocess") for word in arguments)
    runtime.lazy_watchdog = bool(settings.current().watcher)
    runtime.start()
    callbacks = unseen(waits.describe), unseen(turns.as_agent, enders.survey), unseen(turns.end_turn)
    native.start(*callbacks, waits.slice_seconds(), _native.site, [PACKAGE, STANDARD_LIBRARY])
    native.take_over_sleep(time)
    native.take_over_locks(_thread.LockType, _thread.RLock)
    parties.enter("MainThread" if native.is_main_thread() else f"thread-{_thread.get_native_id()}")
    parties.announce_process()
    timers.install()
    os.register_at_fork(before=parties.count_threads, after_in_child=_after_fork)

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
