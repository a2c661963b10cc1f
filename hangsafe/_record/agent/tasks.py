"""asyncio: while an event loop sleeps, its thread waits for the task that it was asked to run, and that for others."""

from __future__ import annotations

import gc
import sys
import time

from hangsafe import _native
from hangsafe._base import marks, settings
from hangsafe._native import agent as native
from hangsafe._record.agent import parties
from hangsafe._record.agent.enders import FIRST_REFRESH_S, Awaited, awaited, refresh_seconds, threads_reaching
from hangsafe._record.agent.references import name_of, stack_of, within_reach
from hangsafe._record.agent.wrapping import around, guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_SHORT_SLEEP = 0.02
_MOST_TASKS = 48
_MOST_POLLERS = 2  # Each takes an edge to every other task.
_WORK_SHARE = 0.02
_TIMER_PATIENCE = 4  # A timer that is due within this many times `stall_after` may be what ends the wait.
_KINDS = {"Lock": "lock", "Event": "event", "Condition": "condition", "Barrier": "barrier"}
_QUEUE_KINDS = {"get": "queue", "put": "queue-room", "join": "queue-tasks"}

_running_loop: Callable[[], Any]
_resting: dict[int, float] = {}  # By selector: its thread's CPU time when its last sleep ran out.


def install(module: Any) -> None:
    global _running_loop
    _running_loop = module.events._get_running_loop
    around(module.selectors.DefaultSelector, "select", _select)


def _select(real: Callable[..., list[object]], selector: object, timeout: float | None = None) -> list[object]:
    """A loop takes an empty answer for a spurious wake-up, so its sleep may be cut into pieces."""
    loop = _running_loop()
    if getattr(loop, "_selector", None) is not selector or (timeout is not None and timeout <= _SHORT_SLEEP):
        return real(selector, timeout)
    cpu_before = _resting.pop(id(selector), None)
    if cpu_before is None:
        if events := real(selector, _SHORT_SLEEP):
            return events
        timeout = timeout and timeout - _SHORT_SLEEP
    longest = refresh_seconds() if cpu_before is not None else min(refresh_seconds(), FIRST_REFRESH_S)
    seconds = min(timeout or longest, longest)
    worked = cpu_before is not None and time.thread_time() - cpu_before > max(seconds * _WORK_SHARE, 0.002)
    wait = guarded(_loop_wait, loop, timeout) if _native.started() else None
    if wait is None:
        return real(selector, timeout)
    with wait:
        events = real(selector, seconds)
        if not events and not worked:
            wait.expire()
    if not events:
        _resting[id(selector)] = time.thread_time()
    return events


def _loop_wait(loop: Any, timeout: float | None) -> _native.Wait | None:
    caller = next((frame for frame in stack_of(sys._getframe()) if frame.f_code.co_name == "run_until_complete"), None)
    mains = _tasks_in(native.variables_of(caller).get("future")) if caller else []
    if not mains:
        return None
    if (first := _task(mains[0])).is_due():
        _Survey(loop).follow(mains)
        first.searched_at = time.monotonic()
    nodes = [_task(each).node for each in mains]
    return _native.Wait("task", nodes, any_of=True, timeout=timeout, provable=False, idle=not parties.leads())


def _tasks_in(future: Any) -> list[Any]:
    """The task itself, or what is left of a `gather`, as `asyncio.run` makes of the tasks that it has cancelled."""
    left = [each for each in getattr(future, "_children", [future]) if each is not None and not each.done()]
    return left if len(left) <= _MOST_TASKS and all(hasattr(each, "get_coro") for each in left) else []


def _task(task: Any) -> Awaited:
    return awaited(task, "task", lambda: getattr(task.get_coro(), "__name__", ""), marks.mark(marks.TASK))


def _coroutines(task: Any) -> list[Any]:
    """Innermost first."""
    chain, coroutine = [], task.get_coro()
    while type(coroutine).__name__ == "coroutine" and coroutine.cr_frame:
        chain.append(coroutine)
        coroutine = coroutine.cr_await
    return chain[::-1]


class _Survey:
    """One look at what a loop's tasks are waiting for."""

    def __init__(self, loop: Any) -> None:
        module = sys.modules["asyncio.tasks"]
        self._pending = list(module.all_tasks(loop))
        everything = getattr(module, "_scheduled_tasks", None) or getattr(module, "_all_tasks", ())
        self._failed = [task for task in list(everything) if task.done() and task._exception][:4]
        self._reach: dict[int, set[int]] = {}
        soon = loop.time() + _TIMER_PATIENCE * settings.current().stall_after
        self._timer_is_due = any(
            not timer._cancelled and timer._when < soon and not _ends_a_sleep(timer) for timer in loop._scheduled[:256]
        )
        self._queue: list[Any] = []
        self._bystanders: set[Any] = set()  # Followed only because another task sleeps.
        self._pollers = 0

    def follow(self, mains: list[Any]) -> None:
        self._queue = list(mains)
        for task in self._queue:
            known, frames = _task(task), [each.cr_frame for each in _coroutines(task)]
            native.place(known.node, parties.site_among([(frame, frame.f_lineno) for frame in frames]))
            if known.note(task._fut_waiter):
                known.node.progress()
            known.node.detail = marks.mark(marks.TASK)
            known.point_to(self._awaited_by(task, frames, known) if frames else [])

    def _nodes(self, tasks: list[Any]) -> list[_native.Node]:
        nodes = []
        for task in tasks:
            if task not in self._queue and len(self._queue) < _MOST_TASKS:
                self._queue.append(task)
            nodes.append(_task(task).node)  # One that is not followed moves whenever the process does.
        return nodes

    def _rest_of_loop(self, task: Any) -> list[_native.Node]:
        self._pollers += 1
        if self._pollers > _MOST_POLLERS:
            return []
        others = [each for each in self._pending[:_MOST_TASKS] if each is not task]
        self._bystanders.update(each for each in others if each not in self._queue)
        self._record_failures()
        unread = {f"task {_task(each).node.name}" for each in self._failed if each._log_traceback}
        return [*self._nodes(others), *(death.node for death in list(parties.deaths) if death.node.name in unread)]

    def _record_failures(self) -> None:
        for failed in self._failed:
            if _task(failed).note(failed):
                parties.record_crash(f"task {_task(failed).node.name}", failed._exception)

    def _awaited_by(self, task: Any, frames: list[FrameType], known: Awaited) -> list[Any]:
        module, function = frames[0].f_globals.get("__name__"), frames[0].f_code.co_name
        variables = native.variables_of(frames[0])
        owner, waiter = variables.get("self"), task._fut_waiter
        if (module, function) == ("asyncio.tasks", "sleep") or function == "serve_forever":
            known.node.detail = marks.mark(marks.TASK, marks.SLEEP_WITH_TIMER if self._timer_is_due else "sleep")
            # If it polls, the others may bring about what it is polling for. The watcher takes these out again.
            may_poll = known.changes > 2 and function == "sleep" and task not in self._bystanders
            return self._rest_of_loop(task) if may_poll else []
        if module == "asyncio.streams" and (transport := getattr(owner, "_transport", None)):
            peer = transport.get_extra_info("peername")
            name = f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else str(peer or "a pipe")
            return [self._open(awaited(owner, "connection", lambda: name), [])]
        if module in ("asyncio.locks", "asyncio.queues"):
            return [self._primitive(task, frames)]
        if module in ("asyncio.tasks", "asyncio.taskgroups"):
            futures = [*variables.get("fs", ()), *getattr(owner, "_tasks", ()), variables.get("fut")]
        else:
            futures = []
        futures = [each for each in futures if hasattr(each, "_asyncio_future_blocking")] or [waiter]
        if self._timer_is_due:
            known.node.detail = marks.mark(marks.TASK, "timer")
        return [node for future in futures[:_MOST_TASKS] for node in self._future(future, task, frames)]

    def _future(self, future: Any, task: Any, frames: list[FrameType]) -> list[Any]:
        if future is None or future.done():
            return []
        if hasattr(future, "get_coro"):
            return self._nodes([future])
        if children := getattr(future, "_children", None):
            pending = [child for child in children if not child.done()][:_MOST_TASKS]
            return [node for child in pending for node in self._future(child, task, frames)]
        if (futures := sys.modules.get("hangsafe._record.agent.futures")) and (node := _in_executor(future, futures)):
            return [node]
        return [self._anyone(future, "future", task, frames)]

    def _primitive(self, task: Any, frames: list[FrameType]) -> _native.Node:
        inside = [each for each in frames if each.f_globals.get("__name__") in ("asyncio.locks", "asyncio.queues")]
        thing = native.variables_of(inside[-1])["self"]
        if hasattr(thing, "get_nowait"):
            return self._anyone(thing, _QUEUE_KINDS.get(inside[-1].f_code.co_name, "queue"), task, frames)
        kind = next((_KINDS[each.__name__] for each in type(thing).__mro__ if each.__name__ in _KINDS), "semaphore")
        if kind in ("lock", "semaphore") and (holders := [each for each in self._pending[:256] if _holds(each, thing)]):
            return self._open(awaited(thing, kind, lambda: _name(thing, frames)), self._nodes(holders))
        return self._anyone(thing, kind, task, frames)

    def _anyone(self, thing: object, kind: str, task: Any, frames: list[FrameType]) -> _native.Node:
        others = [each for each in self._pending[:_MOST_TASKS] if each is not task and self._reaches(each, thing)]
        self._record_failures()
        crashes = [death.node for death in list(parties.deaths) if id(thing) in death.reach]
        threads = sorted(threads_reaching(id(thing)) - {_native.thread_id()})
        return self._open(
            awaited(thing, kind, lambda: _name(thing, frames)), [*crashes, *self._nodes(others), *threads]
        )

    def _open(self, known: Awaited, enders: list[Any]) -> _native.Node:
        known.node.detail = marks.mark(marks.ALARM if self._timer_is_due else marks.OPEN)
        known.point_to(enders)
        return known.node

    def _reaches(self, task: Any, thing: object) -> bool:
        if id(task) not in self._reach:
            self._reach[id(task)] = within_reach(each.cr_frame for each in _coroutines(task))
        return id(thing) in self._reach[id(task)]


def _ends_a_sleep(timer: Any) -> bool:
    return getattr(timer._callback, "__name__", "") == "_set_result_unless_cancelled"


def _name(thing: object, frames: list[FrameType]) -> str:
    outside = (each for each in frames if not each.f_globals.get("__name__", "").startswith("asyncio."))
    return name_of(thing, next(outside, None))


def _holds(task: Any, lock: object) -> bool:
    """Inside `async with`, a coroutine keeps the lock's bound __aexit__. So does one that is still entering."""
    chain = _coroutines(task)
    owners = chain if sys.version_info >= (3, 11) else [each.cr_frame for each in chain]
    exits = sum(
        type(each).__name__ == "method" and each.__self__ is lock and each.__name__ == "__aexit__"
        for each in gc.get_referents(*owners)
    )
    entering = sum(
        each.cr_code.co_name == "__aenter__" and native.variables_of(each.cr_frame).get("self") is lock
        for each in chain
    )
    return exits > entering


def _in_executor(future: Any, futures: Any) -> _native.Node | None:
    """run_in_executor ties its two futures together by callbacks, which close over both."""
    for callback, _ in future._callbacks or ():
        for cell in getattr(callback, "__closure__", None) or ():
            for source in gc.get_referents(cell):
                if type(source).__module__ == "concurrent.futures._base":
                    return futures.future_node(source, None)
    return None
