"""multiprocessing: children and how they end, shared locks and queues, and pools.

Edges between processes are left for the watcher to draw, from pids and from keys that are equal in all processes.
"""

from __future__ import annotations

import os
import sys
from _weakref import ref

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._native import agent as native
from hangsafe._record import runtime
from hangsafe._record.agent import parties
from hangsafe._record.agent.enders import MOST_EDGES, Awaited, awaited
from hangsafe._record.agent.references import name_of, other_threads_frames, stack_of
from hangsafe._record.agent.spans import call_while
from hangsafe._record.agent.threads import party_of, timeout_among, wait_during
from hangsafe._record.agent.turns import POLLED
from hangsafe._record.agent.waits import DESCRIBERS, new_wait
from hangsafe._record.agent.wrapping import AGENT, around, guarded, is_standard, place_of, standard_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from hangsafe._record.agent.waits import Blocked, Plan

_WORKER_LOOPS = {("multiprocessing.pool", "worker"), ("concurrent.futures.process", "_process_worker")}
_SHARED_KINDS = {"Event": "event", "Barrier": "barrier", "Condition": "condition"}
_QUEUE_KINDS = {"put": "queue-room", "join": "queue-tasks"}

_shared_locks: list[Callable[[], Any]] = []
_tidy_at = 64
_membership: _native.Node | None = None


def install_process(module: Any) -> None:
    around(module.BaseProcess, "_bootstrap", _live)
    around(module.BaseProcess, "join", _join)


def install_popen(module: Any) -> None:
    around(module.Popen, "poll", _poll)


def install_synchronize(module: Any) -> None:
    def make_methods(real: Callable[..., None], lock: Any) -> None:
        real(lock)
        if isinstance(lock, (module.Lock, module.RLock)):
            guarded(_share, lock)

    native.take_over_semaphores(module._multiprocessing.SemLock)
    around(module.SemLock, "_make_methods", make_methods)


def install_queues(module: Any) -> None:
    around(module.Queue, "get", _get)
    around(module.SimpleQueue, "get", _get)


def install_pool(module: Any) -> None:
    around(module.Pool, "join", _join_pool)


# Children


def _live(real: Callable[..., int], process: Any, *args: object, **kwargs: object) -> int:
    forked = parties.is_worker_process
    parties.is_worker_process = True
    guarded(parties.announce_process, str(process._name), process._parent_pid)
    guarded(_announce_pool, process)
    if "run" not in vars(process):
        around(process, "run", lambda run: _run(run, process))
    try:
        return real(process, *args, **kwargs)
    finally:
        if forked:  # It is about to call os._exit.
            runtime.finish_child()


def _announce_pool(process: Any) -> None:
    """So that this process's death is not taken for the reason why some other pool is stuck."""
    global _membership
    target, _membership = getattr(process, "_target", None), None
    if type(target) is type(_run) and (standard_name(target.__module__), target.__name__) in _WORKER_LOOPS:
        _membership = parties.fact(marks.WORKER, _pipe_key(process._args[0]))


def _run(real: Callable[[], object], process: Any) -> object:
    del process.run  # The process may be pickled, for a child of its own.
    try:
        return real()
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            guarded(_note_crash, error, process)
        raise


def _note_crash(error: BaseException, process: Any) -> None:
    """As events, since nodes go when the interpreter does."""
    _native.note("child-of", f"{process._parent_pid} {process._name}")
    if _membership:
        _native.note("worker-of", marks.read(_membership.detail)[1])
    site = parties.site_among(parties.frames_of(error))
    _native.note("crash", f"died of {parties.describe_error(error)}", site or None)


def _poll(real: Callable[..., int | None], popen: Any, *args: object, **kwargs: object) -> int | None:
    """Only the parent learns of the signal that ended a child."""
    running = popen.returncode is None
    code = real(popen, *args, **kwargs)
    if running and code and not sys.is_finalizing():
        guarded(parties.Death, "", marks.mark(marks.CHILD_EXIT, f"{popen.pid} {code}"))
    return code


def _process_node(process: Any) -> _native.Node:
    detail = marks.mark(marks.PID, process._popen.pid)
    return awaited(process, "process", lambda: str(process._name), detail).node


def _join(real: Callable[..., None], process: Any, *args: object, **kwargs: object) -> None:
    popen, timeout = getattr(process, "_popen", None), timeout_among(args, kwargs)
    running = getattr(popen, "returncode", 0) is None and timeout != 0
    wait = guarded(_join_wait, process, timeout) if running and _native.started() else None
    wait_during(lambda: real(process, *args, **kwargs), wait, lambda: getattr(popen, "returncode", 0) is not None)


def _is_exiting() -> bool:
    return any(util.is_exiting() for each in runtime.MULTIPROCESSING if (util := sys.modules.get(f"{each}.util")))


def _join_wait(process: Any, timeout: float | None) -> _native.Wait:
    kind = "shutdown" if _is_exiting() else "join"
    name = f"process {process._name}"
    return new_wait(kind, [_process_node(process)], name=name, timeout=timeout)


# Locks, semaphores and queues


def _key(lock: Any) -> str:
    """A lock made for fork has no name, but has the same address in every process."""
    return lock._semlock.name or f"{lock._semlock.handle:x}"


def _share(lock: Any) -> None:
    global _tidy_at
    node = _native.Node("lock", provable=False)
    node.detail = marks.mark(marks.SHARED_LOCK, _key(lock))
    native.share_lock(lock._semlock, node)
    _shared_locks.append(ref(lock))
    if len(_shared_locks) > _tidy_at:
        _shared_locks[:] = [each for each in _shared_locks if each() is not None]
        _tidy_at = 2 * len(_shared_locks) + 64


def after_fork() -> None:
    """Whatever the parent holds, the child does not."""
    locks, _shared_locks[:] = [each() for each in _shared_locks], []
    for lock in locks:
        if lock is not None and native.facts_of_lock(lock._semlock)[0]:
            _share(lock)
        elif lock is not None:
            _shared_locks.append(ref(lock))


def _semaphore(blocked: Blocked, _: dict[str, Any]) -> Plan | None:
    owner, method, frame = None, "", blocked.frame
    for caller in stack_of(blocked.frame):
        if not is_standard(caller.f_code):
            break
        if place_of(caller)[0] in ("multiprocessing.synchronize", "multiprocessing.queues", "threading"):
            candidate = native.variables_of(caller).get("self")
            if standard_name(type(candidate).__module__).startswith("multiprocessing."):
                owner, method = candidate, caller.f_code.co_name
    if native.is_shared(blocked.primitive):
        if native.is_waiting() and owner is not None and not hasattr(owner, "_semlock"):
            return None  # Workers queue up for the lock of an empty queue.
        node = native.node_of_lock(blocked.primitive)
        node.name = node.name or name_of(owner if owner is not None else blocked.primitive, frame)
        return blocked.wait("lock", [node], idle=False), None
    if native.is_waiting():
        return None
    if owner is None:
        node = _native.Node("semaphore", any_of=True, provable=False)
        node.detail = marks.mark(marks.SHARED, blocked.primitive.handle)  # type: ignore[attr-defined]
        return blocked.wait("semaphore", [node]), None
    is_queue = hasattr(owner, "_reader")
    kind = _QUEUE_KINDS.get(method, "queue") if is_queue else _SHARED_KINDS.get(type(owner).__name__, "semaphore")
    known = _shared(owner, kind, frame)
    return blocked.wait(kind.partition("-")[0], [known.node]), known.look_for_deaths


def _shared(thing: Any, kind: str, frame: FrameType | None) -> Awaited:
    lock = thing
    while not hasattr(lock, "_semlock"):
        lock = next(getattr(lock, name) for name in ("_rlock", "_cond", "_lock") if hasattr(lock, name))
    return awaited(thing, kind, lambda: name_of(thing, frame), marks.mark(marks.SHARED, _key(lock)))


def _get(real: Callable[..., object], queue: Any, *args: object, **kwargs: object) -> object:
    blocks = args[0] if args else kwargs.get("block", True)
    records = blocks is True and _native.started() and not native.is_waiting()
    wait = guarded(_get_wait, queue, timeout_among(args, kwargs, 1)) if records else None
    return call_while(wait, real, (queue, *args), kwargs)


def _get_wait(queue: Any, timeout: float | None) -> _native.Wait:
    caller = next(frame for frame in stack_of(sys._getframe()) if not frame.f_code.co_filename.startswith(AGENT))
    if place_of(caller) in _WORKER_LOOPS:
        return _native.Wait("work", idle=True, provable=False)
    known = _shared(queue, "queue", caller)
    known.look_for_deaths()
    return _native.Wait("queue", [known.node], timeout=timeout, idle=not parties.leads())


# Pools


def _pipe_key(queue: Any) -> str:
    """Equal in all processes, and unlike a lock's address not reused by the next pool. Empty if there is no pipe."""
    try:
        return str(os.fstat(queue._reader.fileno()).st_ino)
    except (AttributeError, OSError):
        return ""


def workers_of(pool: object, name: Callable[[], str], tasks: object, threads: list[Any], helpers: list[Any]) -> Awaited:
    """A pool waits for its workers, and for those of its threads that have died or are in the program's code.

    A worker that is a process says itself which pool it serves.
    """
    known = awaited(pool, "workers", name, marks.mark(marks.WORKERS, _pipe_key(tasks)))
    holders: list[Any] = [party.id for party in map(party_of, threads[:MOST_EDGES]) if party]
    frames = other_threads_frames() if native.is_asked() else {}

    def own(party: parties.Party) -> FrameType | None:
        return sys._getframe(1) if party.id == _native.thread_id() else None

    for helper in helpers:
        if party := party_of(helper):
            holders += [death.node for death in list(parties.deaths) if death.thread == party.id]
            if party.id in parties.left_by_fork:
                known.node.detail = marks.mark(marks.FORKED, party.name)
            elif not all(is_standard(each.f_code) for each in stack_of(frames.get(helper._ident) or own(party))):
                holders.append(party.id)
    known.point_to(holders)
    return known


def _workers_of_pool(pool: Any, frame: FrameType | None) -> Awaited:
    helpers = [pool._task_handler, pool._result_handler]
    return workers_of(pool, lambda: name_of(pool, frame), pool._inqueue, list(pool._pool), helpers)


def _join_pool(real: Callable[..., None], pool: object) -> None:
    def describe() -> _native.Wait:
        workers = _workers_of_pool(pool, sys._getframe()).node
        return _native.Wait("join", [workers], name="a pool", provable=False, idle=not parties.leads())

    wait_during(lambda: real(pool), guarded(describe) if _native.started() else None, lambda: True)


def _pool_result(blocked: Blocked, variables: dict[str, Any]) -> Plan | None:
    pool = getattr(variables["self"], "_pool", None)
    if pool is None:
        return None

    def refresh() -> Awaited:
        return _workers_of_pool(pool, blocked.frame)

    return blocked.wait("future", [refresh().node]), refresh


def _thread_pool_worker(blocked: Blocked, _: dict[str, Any]) -> Plan | None:
    is_own_loop = place_of(blocked.frame)[0] == "multiprocessing.pool"
    return (blocked.wait("work", [], idle=True, provable=False), None) if is_own_loop else None


POLLED["multiprocessing.pool", "ApplyResult"] = lambda result: (
    result._pool and _workers_of_pool(result._pool, None).node
)
DESCRIBERS.update(
    {
        ("_multiprocessing", "acquire"): _semaphore,
        ("multiprocessing.pool", "wait"): _pool_result,
        ("multiprocessing.pool", "next"): _pool_result,
        ("multiprocessing.pool", "worker"): _thread_pool_worker,
    }
)
