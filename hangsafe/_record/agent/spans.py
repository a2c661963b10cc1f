"""Where work begins, ends and is waited for. This is all that an adapter for a server or a task pool needs.

`Span(name, role, key="-", queue="-", client=-1)` is what a thread or an asyncio task does for a while. Its role, one of
those in `marks`, says how it is judged. `key` is what others wait for it by, `queue` what they wait behind it in, and
`client` a socket's number. It lasts from `begin()` to `end()`; `enter()` and `leave()` also make it the `current` one.
In a task, a function that is set as its `streams` tells whether the answer is already under way.
"""

from __future__ import annotations

import sys
import zlib
from types import CoroutineType

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._native import agent as native
from hangsafe._record.agent import parties
from hangsafe._record.agent.wrapping import guarded, look_alike, without_agent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, TypeAlias

MOST_AWAITED = 8
_IS_COROUTINE = 0x80  # Among a code's flags.

# A timer or a task that is made during a span keeps this, and so is known to be part of it.
current = native.current_span
request_name = native.request_name
Span: TypeAlias = native.Span
_takes_work: _native.Node | None = None


def enter_work(name: str) -> Span:
    """For `hs.work`. From then on the process is known to take work."""
    global _takes_work
    _takes_work = _takes_work or parties.fact(marks.TAKES_WORK)
    _takes_work.publish()  # Again after a fork.
    return _in_task(Span(name, marks.REQUEST)).enter()


def takes_work(owner: object) -> None:
    """While `owner` lives, a wait of this process that is no part of some work may be for the next piece."""
    vars(owner)["_hangsafe_takes_work"] = parties.fact(marks.TAKES_WORK)


def digest(key: object) -> str:
    """A short word for it that is the same in every process."""
    return f"{zlib.crc32(str(key).encode(errors='replace')):x}"


def stream(span: Span) -> None:
    """Its answer has begun, and may be meant to fall silent for any time, as a stream of events does."""
    span.role, span.streams = marks.CALL, None
    span.stop_counting().show_timer(0)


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
        return setattr(owner, name, in_spans(real, describe))

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        span = guarded(describe, *args)
        if span:
            _in_task(span).enter()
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


def asgi_in_spans(app: Any, streams: Callable[[Any], bool]) -> Any:
    """The application, with each HTTP request a span. `streams(send)` tells whether its answer is under way."""

    def on_waiting(span: Span, send: object) -> None:
        span.streams = lambda: streams(send)
        guarded(_in_task, span)

    return native.asgi_in_spans(app, on_waiting)


def in_spans(function: Callable[..., Any], describe: Callable[..., Span | None]) -> Callable[..., Any]:
    """The function, with each call in the span that `describe` makes of its arguments, as is a coroutine it returns."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if span := guarded(describe, *args):
            span.enter()
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = without_agent(error.__traceback__)
            raise
        finally:
            del args, kwargs  # A traceback's frames keep their callers, and so these, alive.
            if span:
                span.leave()
        return _await_in(span, result) if span and type(result) is CoroutineType else result

    return look_alike(wrapper, function)


async def _await_in(span: Span, awaitable: Any) -> Any:
    _in_task(span).enter()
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
        node.detail = awaited_mark(pool, key, queue)
    return _native.Wait(kind, nodes, timeout=timeout, provable=False, idle=not parties.leads())


def awaited_mark(pool: str, key: str, queue: str) -> str:
    return marks.mark(marks.AWAITED, f"{pool} {key} {queue}")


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


def _in_task(span: Span) -> Span:
    """Makes it the running task's, if there is one."""
    asyncio = sys.modules.get("asyncio")
    if asyncio and (loop := asyncio._get_running_loop()) and (task := asyncio.current_task(loop)):
        _event_loop().add(span, task, loop)
    return span


def _event_loop() -> Any:
    """Importing at every call would cost a request as much as all the rest."""
    global _event_loop
    from hangsafe._record.agent.tasks import event_loop

    _event_loop = event_loop
    return event_loop()
