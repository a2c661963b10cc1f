"""What asyncio's tasks are waiting for, for the words of a report. It follows a bounded number of them."""

from __future__ import annotations

import gc
import sys
import time
from _weakref import ref
from itertools import islice

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._native import agent as native
from hangsafe._record.agent import parties
from hangsafe._record.agent.enders import Awaited, awaited, threads_reaching
from hangsafe._record.agent.references import Reach, name_of, within_reach
from hangsafe._record.agent.wrapping import place_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

# Each gives the node for a concurrent.futures.Future that is its library's.
FUTURES: list[Callable[[Any], _native.Node | None]] = []

MOST_TASKS = 48
_MOST_LISTED = 256
_SEARCH_S = 0.01
_WRAPPERS = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")
_PARTS = {"coroutine": ("cr_frame", "cr_await"), "async_generator": ("ag_frame", "ag_await")}
_PRIMITIVES = ("asyncio.locks", "asyncio.queues")
_KINDS = {"Lock": "lock", "Event": "event", "Condition": "condition", "Barrier": "barrier"}
_QUEUE_KINDS = {"get": "queue", "put": "queue-room", "join": "queue-tasks"}


def node_of(task: Any) -> _native.Node:
    return _known(task).node


def frames_of(task: Any) -> list[FrameType]:
    """Innermost first."""
    return [frame for _, frame in _coroutines(task)]


def task_running(loop: Any, coroutine: object) -> Any:
    return next((task for task in _tasks_of(loop) if task.get_coro() is coroutine), None)


def variables_of(task: Any, function: str) -> dict[str, Any]:
    return next(native.variables_of(each) for each in frames_of(task) if each.f_code.co_name == function)


def note_step(task: Any) -> None:
    """A task that awaits something else than it did has taken a step."""
    known = _known(task)
    if known.last_awaited and (task._fut_waiter is None or known.last_awaited() is not task._fut_waiter):
        known.node.progress()
    known.last_awaited = ref(task if task._fut_waiter is None else task._fut_waiter)


def _known(task: Any) -> Awaited:
    return awaited(task, "task", lambda: getattr(task.get_coro(), "__name__", ""), marks.mark(marks.TASK))


def _coroutines(task: Any) -> list[tuple[Any, FrameType]]:
    """With their frames. Asynchronous generators count too."""
    chain: list[tuple[Any, FrameType]] = []
    each = task.get_coro()
    while True:
        if type(each).__name__ in _WRAPPERS:
            each = next(iter(gc.get_referents(each)), None)
        frame, awaited = _PARTS.get(type(each).__name__, ("", ""))
        if not frame:
            return chain[::-1]
        if getattr(each, frame):  # Cython's have none.
            chain.append((each, getattr(each, frame)))
        each = getattr(each, awaited)


class Survey:
    """One look at a loop's tasks."""

    def __init__(self, loop: Any) -> None:
        listed = _tasks_of(loop)
        self._pending = [task for task in listed if not task.done()]
        self._unread: list[_native.Node] = []
        for task in [task for task in listed if task.done() and task._exception][:4]:
            known = _known(task)
            known.death = known.death or parties.record_crash(f"task {known.node.name}", task._exception)
            self._unread += [known.death.node] if known.death and task._log_traceback else []
        self._reach: dict[int, Reach] = {}
        self._stop_at = time.thread_time() + _SEARCH_S
        self._queue: list[Any] = []

    def follow(self, mains: list[Any]) -> list[Any]:
        """Returns the tasks that these lead to."""
        self._queue = list(mains)
        for task in self._queue:
            known, frames = _known(task), frames_of(task)
            native.place(known.node, parties.site_among([(frame, frame.f_lineno) for frame in frames]))
            sleeps = bool(frames) and place_of(frames[0]) == ("asyncio.tasks", "sleep")
            known.node.detail = marks.mark(marks.TASK, "sleep" * sleeps)
            known.point_to(self._unread[-1:] if sleeps else self._awaited_by(task, frames) if frames else [])
        return self._queue

    def _nodes(self, tasks: list[Any]) -> list[_native.Node]:
        self._queue += [task for task in tasks if task not in self._queue][: MOST_TASKS - len(self._queue)]
        return [node_of(task) for task in tasks if task in self._queue]

    def _awaited_by(self, task: Any, frames: list[FrameType]) -> list[Any]:
        module, variables = place_of(frames[0])[0], native.variables_of(frames[0])
        owner = variables.get("self")
        if module == "asyncio.streams" and (transport := getattr(owner, "_transport", None)):
            peer = transport.get_extra_info("peername")
            name = f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else str(peer or "a pipe")
            return [awaited(owner, "connection", lambda: name).node]
        if module in _PRIMITIVES:
            return [self._primitive(task, frames)]
        futures = []
        if module in ("asyncio.tasks", "asyncio.taskgroups"):
            futures = _unfinished(variables.get("fs") or getattr(owner, "_tasks", None) or [variables.get("fut")])
        return [
            node for future in futures or _unfinished([task._fut_waiter]) for node in self._future(future, task, frames)
        ]

    def _future(self, future: Any, task: Any, frames: list[FrameType]) -> list[Any]:
        if hasattr(future, "get_coro"):
            return self._nodes([future])
        if children := getattr(future, "_children", None):
            return [node for child in _unfinished(children) for node in self._future(child, task, frames)]
        futures = sys.modules.get("hangsafe._record.agent.futures")
        if source := _wrapped_future(future):
            nodes = [*(find(source) for find in FUTURES), futures and futures.future_node(source, None)]
            if found := list(filter(None, nodes)):
                return found[:1]
        return [self._anyone(future, "future", task, frames)]

    def _primitive(self, task: Any, frames: list[FrameType]) -> _native.Node:
        thing, method = _primitive_in(frames)
        if hasattr(thing, "get_nowait"):
            return self._anyone(thing, _QUEUE_KINDS.get(method, "queue"), task, frames)
        kind = next((_KINDS[each.__name__] for each in type(thing).__mro__ if each.__name__ in _KINDS), "semaphore")
        if kind in ("lock", "semaphore") and (holders := [each for each in self._pending if _holds(each, thing)]):
            return _open(thing, kind, frames, self._nodes(holders))
        return self._anyone(thing, kind, task, frames)

    def _anyone(self, thing: object, kind: str, task: Any, frames: list[FrameType]) -> _native.Node:
        same_wait = id(thing), _primitive_in(frames)[1]
        others = [each for each in self._pending[:MOST_TASKS] if each is not task and self._may_end(each, *same_wait)]
        crashes = [death.node for death in list(parties.deaths) if id(thing) in death.reach]
        threads = sorted(threads_reaching(id(thing)) - {_native.thread_id()})
        return _open(thing, kind, frames, [*crashes, *self._nodes(others), *threads])

    def _may_end(self, task: Any, key: int, method: str) -> bool:
        thing, its_method = _primitive_in(frames := frames_of(task))
        if (id(thing), its_method) == (key, method):
            return False
        if id(task) not in self._reach:
            self._reach[id(task)] = within_reach(frames) if time.thread_time() < self._stop_at else Reach()
        return key in self._reach[id(task)]


def _tasks_of(loop: Any) -> list[Any]:
    """Some of them, those that have failed included."""
    module = sys.modules["asyncio.tasks"]
    if sys.version_info < (3, 14):
        everything = module._scheduled_tasks if hasattr(module, "_scheduled_tasks") else module._all_tasks
        listed = [each() for each in list(islice(everything.data, _MOST_LISTED))]
        return [task for task in listed if task is not None and task._loop is loop]
    # Only the pending ones are listed now, so the others are those that their variables hold.
    pending = list(islice(module.all_tasks(loop), _MOST_LISTED))
    frames = (frame for task in pending[:MOST_TASKS] for frame in frames_of(task))
    values = [value for frame in frames for value in native.variables_of(frame).values()]
    values += [item for each in values if type(each) in (list, set, tuple) for item in islice(each, MOST_TASKS)]
    return list(dict.fromkeys([*pending, *(each for each in values if type(each) is module.Task and each.done())]))


def _unfinished(futures: Any) -> list[Any]:
    return list(
        islice((each for each in futures if hasattr(each, "_asyncio_future_blocking") and not each.done()), MOST_TASKS)
    )


def _primitive_in(frames: list[FrameType]) -> tuple[object, str]:
    """The lock or queue that a task has called, and the method."""
    inside = [each for each in frames if place_of(each)[0] in _PRIMITIVES]
    return (native.variables_of(inside[-1]).get("self"), inside[-1].f_code.co_name) if inside else (None, "")


def _open(thing: object, kind: str, frames: list[FrameType], enders: list[Any]) -> _native.Node:
    outside = (each for each in frames if not place_of(each)[0].startswith("asyncio."))
    known = awaited(thing, kind, lambda: name_of(thing, next(outside, None)))
    known.point_to(enders)
    return known.node


def _holds(task: Any, lock: object) -> bool:
    """Inside `async with`, a coroutine keeps the lock's bound __aexit__. So does one that is still entering."""
    chain = _coroutines(task)
    owners = [each if sys.version_info >= (3, 11) else frame for each, frame in chain]
    exits = sum(
        type(each).__name__ == "method" and each.__self__ is lock and each.__name__ == "__aexit__"
        for each in gc.get_referents(*owners)
    )
    entering = sum(
        each.f_code.co_name == "__aenter__" and native.variables_of(each).get("self") is lock for _, each in chain
    )
    return exits > entering


def _wrapped_future(future: Any) -> Any:
    """run_in_executor ties its two futures together by callbacks, which close over both."""
    for callback, _ in future._callbacks or ():
        for cell in getattr(callback, "__closure__", None) or ():
            for source in gc.get_referents(cell):
                if type(source).__module__ == "concurrent.futures._base":
                    return source
    return None
