"""Brings queues, semaphores, joins and the clock under the scheduler. Locks and thread starts are in csrc/explore.

A hook gets the real call, bound, and then its arguments. It mostly just waits, and returns NotImplemented to have the
real call made, which by then does not block.
"""

from __future__ import annotations

import _thread
import os
import sys
import time

from hangsafe._explore import _scheduler as scheduler
from hangsafe._explore import files
from hangsafe._explore.waiting import TIMED_OUT, seconds_in, then_switch, until
from hangsafe._record.agent.imports import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any

_ANY_THREAD_ENDS = 1  # As kAnyThreadEnds in csrc/explore/model.h.
_RECURSIVE_MUTEX = 0


def install() -> None:
    """Comes after the agent's hooks, so that the agent sees no wait until the scheduler lets go."""
    scheduler.hash_by_order()
    scheduler.intercept_locks(_thread)
    scheduler.intercept_thread_starts(_thread)
    scheduler.intercept_time(time)
    scheduler.intercept(sys.settrace, _set_trace)
    scheduler.intercept(sys.__excepthook__, lambda real, *error: _note_error(*error[1:]))
    scheduler.intercept(_thread._excepthook, lambda real, error: _note_error(error.exc_value, error.exc_traceback))
    if sys.version_info < (3, 13):
        scheduler.intercept(_thread._set_sentinel, _set_sentinel)  # type: ignore[attr-defined]
    else:
        scheduler.intercept(_thread._ThreadHandle.join, _join)
        scheduler.intercept(_thread._ThreadHandle._set_done, _set_done)
        scheduler.intercept(_thread._shutdown, _join_all)
    files.install()
    when_imported("queue", _install_queue)
    when_imported("multiprocessing.synchronize", _install_semaphores)
    # A loop that stops between two of its turns drops what another thread has just handed it.
    when_imported("asyncio.events", lambda events: scheduler.intercept(events._set_running_loop, then_switch))
    when_imported("datetime", _install_datetime)
    when_imported("hangsafe._native", lambda native: native.set_sleep_hook(scheduler.SLEEP_HOOK))
    when_imported("threading", lambda module: _hash_by_age(module.Thread))
    when_imported("concurrent.futures._base", lambda module: _hash_by_age(module.Future))


def _set_trace(real: Any, function: object) -> None:
    real(function)
    scheduler.share_tracing()


def _note_error(error: BaseException | None, traceback: TracebackType | None) -> object:
    if error is not None and not isinstance(error, SystemExit):
        where = ""
        while traceback:
            where = f" at {os.path.basename(traceback.tb_frame.f_code.co_filename)}:{traceback.tb_lineno}"
            traceback = traceback.tb_next
        scheduler.note_error(f"{type(error).__name__}{where}".encode(errors="replace"))
    return NotImplemented


def _set_sentinel(real: Any) -> object:
    lock = real()  # The interpreter releases it as the thread ends, with no call that could be intercepted.
    scheduler.notify_at_thread_end(id(lock))
    return lock


def _join(real: Any, timeout: float | None = None) -> object:
    handle = real.__self__
    if handle.ident in (0, _thread.get_ident()):
        return NotImplemented
    seconds = None if timeout is None or timeout < 0 else timeout
    return None if until(handle.is_done, seconds, key=_ANY_THREAD_ENDS) is TIMED_OUT else NotImplemented


def _set_done(real: Any) -> None:
    real()
    scheduler.notify(_ANY_THREAD_ENDS)


def _join_all(real: Any) -> object:
    threading = sys.modules["threading"]
    until(
        lambda: all(each.daemon or each._handle.is_done() for each in threading.enumerate()), None, key=_ANY_THREAD_ENDS
    )
    return NotImplemented


def _install_queue(queue: Any) -> None:
    def get(real: Any, block: bool = True, timeout: float | None = None) -> object:
        items = real.__self__
        if until(items.qsize, seconds_in(timeout) if block else 0, key=id(items)) is TIMED_OUT:
            raise queue.Empty
        return NotImplemented

    def put(real: Any, *args: object, **kwargs: object) -> None:
        scheduler.sync_point()
        real(*args, **kwargs)
        scheduler.notify(id(real.__self__))
        scheduler.sync_point()

    scheduler.intercept(queue.SimpleQueue.get, get)
    scheduler.intercept(queue.SimpleQueue.get_nowait, lambda real: get(real, False))
    scheduler.intercept(queue.SimpleQueue.put, put, everyone=True)
    scheduler.intercept(queue.SimpleQueue.put_nowait, put, everyone=True)


def _install_semaphores(synchronize: Any) -> None:
    def acquire(real: Any, block: bool = True, timeout: float | None = None) -> object:
        lock = real.__self__

        def is_free() -> bool:
            return not lock._is_zero() or (lock.kind == _RECURSIVE_MUTEX and lock._is_mine())

        seconds = 0 if not block else None if timeout is None else max(timeout, 0)
        return False if until(is_free, seconds, semaphore=lock.handle) is TIMED_OUT else NotImplemented

    kind = synchronize._multiprocessing.SemLock
    for method in (kind.acquire, kind.__enter__):
        scheduler.intercept(method, acquire)
    for method in (kind.release, kind.__exit__):
        scheduler.intercept(method, then_switch)


def _install_datetime(module: Any) -> None:
    def now(real: Any, tz: object = None) -> object:
        return real.__self__.fromtimestamp(scheduler.wall_time(), tz)

    scheduler.intercept(module.datetime.now, now)
    scheduler.intercept(module.datetime.utcnow, lambda real: real.__self__.utcfromtimestamp(scheduler.wall_time()))


def _hash_by_age(kind: Any) -> None:
    """For classes that may be older than `hash_by_order`, and that the agent may be the first to hash."""
    real_init, made = kind.__init__, 0

    def __init__(self: Any, *args: object, **kwargs: object) -> None:
        nonlocal made
        made += 1
        self.__dict__.setdefault("_hangsafe_hash", made)
        real_init(self, *args, **kwargs)

    __init__.__wrapped__ = real_init  # type: ignore[attr-defined]
    kind.__init__ = __init__
    kind.__hash__ = lambda self: self.__dict__.setdefault("_hangsafe_hash", id(self) >> 4)
