"""Where work begins, ends and is waited for. This is all that an adapter for a server or a task pool needs.

A span is what a thread or an asyncio task does for a while. Its role, one of those in `marks`, says how it is judged.
"""

from __future__ import annotations

import sys
from _contextvars import ContextVar

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._native import agent as native
from hangsafe._record.agent import parties
from hangsafe._record.agent.wrapping import around, guarded, look_alike, without_agent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

MOST_AWAITED = 8
_IS_COROUTINE = 0x80  # Among a code's flags.

# A timer or a task that is made during a span keeps this, and so is known to be part of it.
current: ContextVar[Span | None] = ContextVar("hangsafe.work", default=None)
_takes_work: _native.Node | None = None


class Span:
    """`key` is what others wait for it by, and `queue` what they wait behind it in. `client` is a socket's number.

    In a task, `streams()` tells whether the answer is already under way.
    """

    __slots__ = ("_loop", "_outer", "_words", "name", "role", "shown", "streams", "task")

    def __init__(
        self,
        name: str,
        role: str = marks.REQUEST,
        key: str = "-",
        queue: str = "-",
        client: int = -1,
        streams: Callable[[], bool] = bool,
    ) -> None:
        self.name, self.role, self.streams, self._words = name, role, streams, f"{key} {queue} {client}"
        self.shown: Any = None
        self.task: Any = None

    def begin(self, task: Any = None) -> Span:
        self.task = task
        self.shown = native.Span(self.name, self._detail(0), self.role in marks.WORK)
        if task:
            self._loop = _event_loop()
            self._loop.add(self)
        return self

    def end(self) -> None:
        if self.shown:
            self.shown.end()
        if self.task:
            self._loop.spans.pop(self, None)
        self.shown = self.task = None

    def enter(self, task: Any = None) -> Span:
        self._outer = current.get()
        current.set(self)
        return self.begin(task)

    def leave(self) -> None:
        self.end()
        current.set(self._outer)

    def stream(self) -> None:
        """Its answer has begun, and may be meant to fall silent for any time, as a stream of events does."""
        if self.shown:
            self.role, self.streams = marks.CALL, bool
            self.shown.stop_counting()
            self.show_timer(0)

    def show_timer(self, due: float) -> None:
        """When the next timer that was set during it is due, or 0."""
        self.shown.node.detail = self._detail(int(min(due, 1e9) * 1e9))

    def _detail(self, due_ns: int) -> str:
        return f"agent {marks.SPAN} {self.role} {self._words} {due_ns} {self.task is not None:d}"


class work:
    """`with hs.work("request 17"):` marks a piece of work, in a thread or an asyncio task.

    While it is open, whoever runs it is judged as a main thread is. With none open, waiting for more is no stall.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"work: name must be a str, not {type(name).__name__}")
        self._name = f'work "{name[:40]}"'

    def __enter__(self) -> None:
        global _takes_work
        _takes_work = _takes_work or parties.fact(marks.TAKES_WORK)
        _takes_work.publish()  # Again after a fork.
        self._span = Span(self._name).enter(_running_task())

    def __exit__(self, *error: object) -> None:
        self._span.leave()


def request_name(method: str, path: str) -> str:
    return f'request "{method} {path.partition("?")[0][:28]}"'


def serving() -> Span:
    """For a loop that waits for clients. One that a library runs on the side, as for its metrics, is its own affair."""
    return Span("", marks.SERVER if parties.is_the_programs() else marks.SERVICE)


def housekeeping() -> Span:
    """For a framework's own loop, which has no clients but the job."""
    return Span("", marks.SERVICE)


def span_during(owner: object, name: str, describe: Callable[..., Span | None]) -> None:
    """Each call of `owner.name`, which may be async, runs in the span that `describe` makes of its arguments."""
    real = getattr(owner, name)
    if not real.__code__.co_flags & _IS_COROUTINE:
        return around(owner, name, lambda real, *args, **kwargs: call_in(guarded(describe, *args), real, args, kwargs))

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        span = guarded(describe, *args)
        if span:
            span.enter(_running_task())
        try:
            return await real(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = without_agent(error.__traceback__)
            raise
        finally:
            if span:
                span.leave()

    setattr(owner, name, look_alike(wrapper, real))
    return None


def call_in(span: Span | None, function: Callable[..., Any], args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    if span is None:
        return function(*args, **kwargs)
    span.enter()
    try:
        return function(*args, **kwargs)
    finally:
        span.leave()


async def await_in(span: Span, awaitable: Any) -> Any:
    span.enter(_running_task())
    try:
        return await awaitable
    except BaseException as error:
        error.__traceback__ = without_agent(error.__traceback__)
        raise
    finally:
        span.leave()


def awaiting(
    pool: str, keys: list[tuple[str, str]], timeout: float | None, kind: str = "result", name: str = ""
) -> _native.Wait:
    """A wait for the spans with these keys and queues, in any process. With none or too many, for the pool's."""
    nodes = []
    for key, queue in keys if 0 < len(keys) <= MOST_AWAITED else [("-", "-")]:
        nodes.append(node := _native.Node(kind, name, provable=False))
        node.detail = f"agent {marks.AWAITED} {pool} {key} {queue}"
    return _native.Wait(kind, nodes, timeout=timeout, provable=False, idle=not parties.leads())


def call_while(
    wait: _native.Wait | None,
    function: Callable[..., Any],
    args: Iterable[Any],
    kwargs: dict[str, Any],
    has_come: Callable[[Any], bool] = lambda result: True,
    pause: float | None = None,
) -> Any:
    """`pause` is the timeout of a call that waits in native code, so that a loop of such calls is judged as a poll."""
    if wait is None:
        return function(*args, **kwargs)
    results = []

    def call() -> bool:
        results.append(function(*args, **kwargs))
        return has_come(results[0])

    with wait:
        try:
            native.pause_during(pause, call) if pause and parties.main_thread else call()
        finally:
            if not (results and has_come(results[0])):
                wait.expire()
    return results.pop()


class Pool:
    """Says, for as long as it lives, that this process hands work to a pool of workers."""

    def __init__(self, name: str) -> None:
        self._node = parties.fact(marks.POOL, "0 ", name)

    def show(self, is_all_here: bool, unscheduled: str = "") -> None:
        """`is_all_here` if every worker is a process of this job. `unscheduled` says why a task cannot start."""
        self._node.detail = marks.mark(marks.POOL, f"{is_all_here:d} {unscheduled}")


def _running_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio.current_task(loop) if asyncio and (loop := asyncio._get_running_loop()) else None


def _event_loop() -> Any:
    """Importing at every call would cost a request as much as all the rest."""
    global _event_loop
    from hangsafe._record.agent.tasks import event_loop

    _event_loop = event_loop
    return event_loop()
