"""asyncio: while an event loop sleeps, its thread waits for the task that it was asked to run.

While a watcher asks, each task's steps are traced as a thread's turns are, and the loop's timers are shown. A loop
that runs spans has a pulse, a timer of the agent's, which works in any kind of loop and stops when the loop is blocked.
"""

from __future__ import annotations

import _thread
import gc
import sys
import time
import weakref
from contextvars import Context
from itertools import islice
from types import MethodType

from hangsafe import _native
from hangsafe._base import marks, settings
from hangsafe._native import agent as native
from hangsafe._record.agent import parties, spans, turns
from hangsafe._record.agent.references import stack_of
from hangsafe._record.agent.task_edges import MOST_TASKS, Survey, frames_of, node_of, note_step, task_running
from hangsafe._record.agent.timers import Timer
from hangsafe._record.agent.waits import slice_seconds
from hangsafe._record.agent.wrapping import around, guarded, is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SHORT_SLEEP = 0.02
_MOST_TIMERS = 256
_SURVEY_STALLS = 0.25

_events: Any
_traced_run: object = None
_unwrapped: weakref.WeakSet[Any] = weakref.WeakSet()
_local = _thread._local()


class _Task(turns.Loop):
    rests_until = 0.0
    is_housekeeping = False


class _EventLoop:
    """What is known of the one that this thread runs."""

    def __init__(self) -> None:
        self.is_resting = False  # Its last sleep ran out.
        self._tasks: weakref.WeakKeyDictionary[Any, _Task] = weakref.WeakKeyDictionary()
        self._followed: set[int] = set()
        self._timers = {is_own: Timer("task", is_own) for is_own in (True, False)}
        self._surveyed_at = self._moved_at = self._work_surveyed_at = 0.0
        self.spans: dict[spans.Span, bool] = {}  # With whether it was open at the last survey.
        self._pulse = Timer("pulse", is_own=False)
        self._pulsing: object = None

    def add(self, span: spans.Span, task: Any, loop: Any) -> None:
        span.task, span.among, self.spans[span] = task, self.spans, False
        if self._pulsing is not loop:
            self._set_pulse(loop)

    def run(self, loop: Any, main: Any) -> spans.Span:
        """For a loop whose sleep cannot be wrapped. `main` is a task, or the coroutine that is about to become one."""
        span = spans.Span("", marks.LOOP)
        self.add(span, main, loop)
        return span.begin()

    def _set_pulse(self, loop: Any) -> None:
        self._pulsing = loop
        self._pulse.set(_native.thread_id(), time.monotonic() + slice_seconds() if loop else 0.0)
        if loop:
            loop.call_later(slice_seconds(), _beat, loop, context=Context())

    def step_aside(self, loop: Any, selector: Any, real: Callable[..., object]) -> None:
        """A busy server would feel the wrapper around its sleep, so it goes without until its next pulse."""
        if self._pulsing is loop and not native.is_asked() and "select" not in vars(selector):
            selector.select = MethodType(real, selector)
            _unwrapped.add(selector)

    def beat(self, loop: Any) -> None:
        if (selector := getattr(loop, "_selector", None)) and selector in _unwrapped:
            _unwrapped.remove(selector)
            del selector.select
        self._set_pulse(loop if self.spans else None)
        now = time.monotonic()
        if now - self._work_surveyed_at > settings.current().stall_after * _SURVEY_STALLS:
            self._work_surveyed_at = now
            turns.as_agent(self._survey_work, loop)
        elif native.is_asked():
            turns.as_agent(self._show_timers, loop)

    def _survey_work(self, loop: Any) -> None:
        """It is done unasked, since asking has every step traced, which a busy server would feel."""
        for span in (each for each in islice(self.spans, MOST_TASKS) if each.role == marks.LOOP and native.is_asked()):
            if main := span.task if hasattr(span.task, "get_coro") else task_running(loop, span.task):
                followed = Survey(loop).follow([main])
                self._followed = set(map(id, followed))
                span.show_task(node_of(main))
                for task in followed:
                    note_step(task)
        work = [span for span in islice(self.spans, _MOST_TIMERS) if span.role in marks.WORK]
        standing = [span for span in work if self.spans[span]][:MOST_TASKS]
        self.spans.update(dict.fromkeys(work, True))
        for span in standing:
            span.show_task(node_of(span.task))
            if span.streams and span.streams():
                spans.stream(span)
        for task in Survey(loop).follow([span.task for span in standing]) if standing else ():
            if not ((known := self._tasks.get(task)) and known.state == marks.SAME):
                note_step(task)
        self._show_timers(loop)

    def show(self, loop: Any, mains: list[Any]) -> None:
        now = time.monotonic()
        if now - self._surveyed_at > settings.current().stall_after * _SURVEY_STALLS:
            self._surveyed_at, self._followed = now, set(map(id, Survey(loop).follow(mains)))
        self._show_timers(loop)
        if now - self._moved_at > slice_seconds():
            still = turns.Loop()
            still.state = marks.SAME
            turns.own_record().show(still)

    def _show_timers(self, loop: Any) -> None:
        """By whose they are: a span's, the thread's own, or some other task's."""
        due: dict[object, list[float]] = {True: [], False: []}
        serves = any(span.role in (marks.SERVER, marks.SERVICE) for span in islice(self.spans, _MOST_TIMERS))
        timers = _timers_of(loop)
        for when, callback, args, context in timers[:_MOST_TIMERS]:
            task, span = _sleeper(callback, args), context.get(spans.current)
            known = self._tasks.get(task) if task else None
            if callback is _beat or (known and known.state == marks.SAME):
                continue
            if span and span in self.spans and span.role in marks.WORK:
                due.setdefault(span, []).append(when)
            elif (known and known.is_housekeeping) or (serves and task and not _is_users(task)):
                continue
            due[task is None or id(task) in self._followed].append(when)
        if len(timers) > _MOST_TIMERS:
            due[True].append(timers[0][0])
        for is_own, timer in self._timers.items():
            timer.set(_native.thread_id(), min(due[is_own], default=0.0))
        for span in islice(self.spans, MOST_TASKS):
            span.show_timer(min(due.get(span, [timers[0][0]] if len(timers) > _MOST_TIMERS else [0.0])))

    def wants_trace(self, task: Any) -> bool:
        known = self._tasks.get(task)
        return time.monotonic() >= known.rests_until if known else len(self._tasks) < _MOST_TIMERS

    def end_step(self, task: Any, events: Any) -> None:
        known, frames = self._tasks.setdefault(task, _Task()), frames_of(task)
        has_turned = known.state != marks.NEW or known.rests_until > 0
        known.rests_until = time.monotonic() + known.end_turn(events if frames else None, frames)
        is_librarys = id(task) not in self._followed and not _is_users(task)
        known.is_housekeeping, known.polled = bool(frames) and has_turned and is_librarys, []
        if task.done():
            del self._tasks[task]
        if known.state == marks.MOVED and not known.is_housekeeping:
            self._moved_at = time.monotonic()
            turns.own_record().show(known)


def install(module: Any) -> None:
    global _events
    _events = module.events
    around(module.selectors.DefaultSelector, "select", _select)


def event_loop() -> _EventLoop:
    return vars(_local).get("loop") or vars(_local).setdefault("loop", _EventLoop())


def _beat(loop: Any) -> None:
    native.attend()
    guarded(event_loop().beat, loop)


def _is_users(task: Any) -> bool:
    return any(is_users(each.f_code) for each in frames_of(task))


def _timers_of(loop: Any) -> list[tuple[float, Any, Any, Context]]:
    """When each is due, its callback with the arguments, and its context. One more than are looked at, at most."""
    if hasattr(loop, "_scheduled"):
        live = islice((each for each in loop._scheduled if not each._cancelled), _MOST_TIMERS + 1)
        return [(each._when, each._callback, each._args, each._context) for each in live]
    # uvloop shows its own to the garbage collector alone.
    sets = (each for each in gc.get_referents(loop) if type(each) is set and each)
    handles = next((each for each in sets if type(next(iter(each))).__name__ == "TimerHandle"), ())
    timers = []
    for handle in islice(handles, _MOST_TIMERS + 1):
        parts = {type(each): each for each in gc.get_referents(handle)}
        callback = next((each for kind, each in parts.items() if callable(each) and kind is not type), None)
        timers.append((handle.when() - loop.time() + time.monotonic(), callback, parts.get(tuple), parts[Context]))
    return timers


def _select(real: Callable[..., list[object]], selector: object, timeout: float | None = None) -> list[object]:
    """A loop takes an empty answer for a spurious wake-up, so its sleep may be cut into pieces."""
    loop = _events._get_running_loop()
    if timeout == 0 or getattr(loop, "_selector", None) is not selector or not _native.started():
        return real(selector, timeout)
    known = event_loop()
    if not known.is_resting:
        is_short = timeout is not None and timeout <= _SHORT_SLEEP
        events = real(selector, timeout if is_short else _SHORT_SLEEP)
        known.is_resting = not events and (not is_short or native.is_asked())
        if events:
            known.step_aside(loop, selector, real)
        return events
    native.attend()
    wait = guarded(_loop_wait, known, loop, timeout)
    seconds = min(timeout or slice_seconds(), slice_seconds())
    if wait is None:
        events = real(selector, seconds)
    else:
        with wait:
            if not (events := real(selector, seconds)):
                wait.expire()
    known.is_resting = not events and (seconds > _SHORT_SLEEP or native.is_asked())
    return events


def _loop_wait(known: _EventLoop, loop: Any, timeout: float | None) -> _native.Wait:
    caller = next((frame for frame in stack_of(sys._getframe()) if frame.f_code.co_name == "run_until_complete"), None)
    future = native.variables_of(caller).get("future") if caller else None
    # The task itself, or what is left of a `gather`, as `asyncio.run` makes of the tasks that it has cancelled.
    left = (each for each in getattr(future, "_children", [future]) if hasattr(each, "get_coro") and not each.done())
    mains = list(islice(left, MOST_TASKS))
    if native.is_asked() and not parties.keeps_house():
        _trace_steps()
        turns.as_agent(known.show, loop, mains)
    idle = not (mains and parties.leads())
    return _native.Wait("task", list(map(node_of, mains)), any_of=True, timeout=timeout, provable=False, idle=idle)


def _trace_steps() -> None:
    """Only for as long as a watcher asks, since a busy loop would feel the wrapper."""
    global _traced_run
    if _traced_run is None:
        around(_events.Handle, "_run", _run)
        _traced_run = _events.Handle._run


def _run(real: Callable[[Any], None], handle: Any) -> None:
    global _traced_run
    if not native.is_asked():
        if _events.Handle._run is _traced_run:
            _events.Handle._run, _traced_run = real, None
        return real(handle)
    task = _task_behind(handle._callback)
    if task is None or parties.keeps_house() or not guarded(event_loop().wants_trace, task):
        return real(handle)
    native.end_trace()
    is_traced = native.begin_trace()
    try:
        return real(handle)
    finally:
        events = native.end_trace()
        turns.as_agent(event_loop().end_step, task, events if is_traced else None)


def _task_behind(callback: Any) -> Any:
    """The one that it wakes, or steps."""
    is_method = type(callback).__name__ in ("builtin_function_or_method", "method") or "Task" in type(callback).__name__
    owner = getattr(callback, "__self__", None) if is_method else None
    tasks = sys.modules["asyncio.tasks"]
    return owner if issubclass(type(owner), (tasks.Task, tasks._PyTask)) else None


def _sleeper(callback: object, args: Any) -> Any:
    """The task whose sleep a timer ends."""
    if callback is not sys.modules["asyncio.futures"]._set_result_unless_cancelled:
        return None
    return next(filter(None, (_task_behind(each) for each, _ in args[0]._callbacks or ())), None)
