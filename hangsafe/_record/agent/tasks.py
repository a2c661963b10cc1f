"""asyncio: while an event loop sleeps, its thread waits for the task that it was asked to run.

While a watcher asks, each task's steps are traced as a thread's turns are, and the loop's timers are shown.
"""

from __future__ import annotations

import _thread
import sys
import time
import weakref
from itertools import islice

from hangsafe import _native
from hangsafe._base import marks, settings
from hangsafe._native import agent as native
from hangsafe._record.agent import parties, turns
from hangsafe._record.agent.references import stack_of
from hangsafe._record.agent.task_edges import MOST_TASKS, Survey, frames_of, node_of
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
        self._surveyed_at = self._moved_at = 0.0

    def show(self, loop: Any, mains: list[Any]) -> None:
        now = time.monotonic()
        if now - self._surveyed_at > settings.current().stall_after * _SURVEY_STALLS:
            self._surveyed_at, self._followed = now, set(map(id, Survey(loop).follow(mains)))
        due: dict[bool, list[float]] = {True: [], False: []}
        for timer in loop._scheduled[:_MOST_TIMERS]:
            task = _sleeper(timer)
            known = self._tasks.get(task) if task else None
            if not timer._cancelled and not (known and (known.state == marks.SAME or known.is_housekeeping)):
                due[task is None or id(task) in self._followed].append(timer._when)
        if len(loop._scheduled) - loop._timer_cancelled_count > _MOST_TIMERS:
            due[True].append(loop._scheduled[0]._when)
        for is_own, times in due.items():
            self._timers[is_own].set(_native.thread_id(), min(times, default=0.0))
        if now - self._moved_at > slice_seconds():
            still = turns.Loop()
            still.state = marks.SAME
            turns.own_record().show(still)

    def wants_trace(self, task: Any) -> bool:
        known = self._tasks.get(task)
        return time.monotonic() >= known.rests_until if known else len(self._tasks) < _MOST_TIMERS

    def end_step(self, task: Any, events: Any) -> None:
        known, frames = self._tasks.setdefault(task, _Task()), frames_of(task)
        has_turned = known.state != marks.NEW or known.rests_until > 0
        known.rests_until = time.monotonic() + known.end_turn(events if frames else None, frames)
        is_librarys = id(task) not in self._followed and not any(is_users(each.f_code) for each in frames)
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


def _event_loop() -> _EventLoop:
    return vars(_local).get("loop") or vars(_local).setdefault("loop", _EventLoop())


def _select(real: Callable[..., list[object]], selector: object, timeout: float | None = None) -> list[object]:
    """A loop takes an empty answer for a spurious wake-up, so its sleep may be cut into pieces."""
    loop = _events._get_running_loop()
    if timeout == 0 or getattr(loop, "_selector", None) is not selector or not _native.started():
        return real(selector, timeout)
    known = _event_loop()
    if not known.is_resting:
        is_short = timeout is not None and timeout <= _SHORT_SLEEP
        events = real(selector, timeout if is_short else _SHORT_SLEEP)
        known.is_resting = not events and (not is_short or native.is_asked())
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
    if native.is_asked():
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
    if task is None or not guarded(_event_loop().wants_trace, task):
        return real(handle)
    native.end_trace()
    is_traced = native.begin_trace()
    try:
        return real(handle)
    finally:
        events = native.end_trace()
        turns.as_agent(_event_loop().end_step, task, events if is_traced else None)


def _task_behind(callback: Any) -> Any:
    """The one that it wakes, or steps."""
    is_method = type(callback).__name__ in ("builtin_function_or_method", "method") or "Task" in type(callback).__name__
    owner = getattr(callback, "__self__", None) if is_method else None
    tasks = sys.modules["asyncio.tasks"]
    return owner if issubclass(type(owner), (tasks.Task, tasks._PyTask)) else None


def _sleeper(timer: Any) -> Any:
    """The task whose sleep it ends."""
    if timer._callback is not sys.modules["asyncio.futures"]._set_result_unless_cancelled:
        return None
    return next(filter(None, (_task_behind(callback) for callback, _ in timer._args[0]._callbacks or ())), None)
