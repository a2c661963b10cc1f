"""threading: each thread's life, joins, and the wait for threads at exit."""

from __future__ import annotations

import sys
from _thread import get_ident

from hangsafe import _native
from hangsafe._native import agent as native
from hangsafe._record.agent import parties
from hangsafe._record.agent.enders import MOST_EDGES
from hangsafe._record.agent.references import stack_of
from hangsafe._record.agent.turns import POLLED
from hangsafe._record.agent.waits import new_wait
from hangsafe._record.agent.wrapping import around, guarded, is_standard, is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PARTY = "_hangsafe_party"
_BY_USER = "_hangsafe_by_user"
# By class name, threads whose end is up to something else.
STAND_INS: dict[str, Callable[[Any], _native.Node | None]] = {}
_exiting: int | None = None  # The ident of the thread that is shutting the interpreter down.


def install(threading: Any) -> None:
    around(threading.Thread, "_bootstrap_inner", _live)
    around(threading.Thread, "start", _start)
    around(threading.Thread, "join", _join)
    around(threading, "_shutdown", lambda real: _shut_down(real, threading))
    POLLED["threading", "Thread"] = lambda thread: (
        (party := party_of(thread)) and party.id not in parties.ended and party.end
    )


def install_queues(queue: Any) -> None:
    """Taking an item is progress even if it needs no wait, as when a consumer works through a backlog."""

    def counting(real: Callable[[object], object]) -> Callable[[object], object]:
        def _get(self: object) -> object:
            count()
            return real(self)

        return _get

    count = native.count_progress
    for kind in (queue.Queue, queue.LifoQueue, queue.PriorityQueue):
        kind._get = counting(kind._get)


def party_of(thread: object) -> parties.Party | None:
    return getattr(thread, "__dict__", {}).get(_PARTY)


def _start(real: Callable[..., None], thread: Any) -> None:
    caller = next((each.f_code for each in stack_of(sys._getframe()) if not is_standard(each.f_code)), None)
    if caller and is_users(caller):
        thread.__dict__[_BY_USER] = True
    real(thread)


def _live(real: Callable[..., None], thread: Any) -> None:
    party = guarded(_begin, thread) if _native.started() else None
    try:
        real(thread)
    finally:
        if party and not sys.is_finalizing():
            guarded(_end, party)


def _begin(thread: Any) -> parties.Party:
    party = thread.__dict__[_PARTY] = parties.enter(str(thread._name))
    party.end = _native.Node("end", party.name)
    party.end.hold(party.id, 0)
    party.is_the_programs = thread.__dict__.pop(_BY_USER, False)
    if isinstance(thread, sys.modules["threading"].Timer):
        native.mark_timer()
    elif thread._daemonic and _runs_a_library(thread):
        native.mark_housekeeper()

    def report(real: Callable[..., None], *args: object) -> None:
        guarded(parties.record_crash, party.name, sys.exc_info()[1], party.id)
        real(*args)

    around(thread, "_invoke_excepthook", report)
    return party


def _runs_a_library(thread: Any) -> bool:
    bodies = (
        getattr(each, "__func__", each)
        for each in (native.plain_attribute(thread, "_target"), type(thread).run)
        if type(each).__name__ in ("function", "method")
    )
    codes = [each.__code__ for each in bodies if type(each) is type(_begin) and not is_standard(each.__code__)]
    return bool(codes) and not any(map(is_users, codes))


def _end(party: parties.Party) -> None:
    if party.end:
        party.end.clear()
    parties.leave(party)
    if native.holds_awaited_lock():
        _native.note("thread-exit", party.name)


def wait_during(call: Callable[[], Any], wait: _native.Wait | None, succeeded: Callable[[], bool]) -> Any:
    """Make a call that joins something, with its wait shown."""
    if wait is None:
        return call()
    with wait:
        try:
            return call()
        finally:
            if not guarded(succeeded):
                wait.expire()


def timeout_among(args: tuple[object, ...], kwargs: dict[str, object], position: int = 0) -> float | None:
    """A timeout that is no number is for the real call to refuse."""
    timeout = args[position] if len(args) > position else kwargs.get("timeout")
    if timeout is None:
        return None
    return min(timeout, 1e9) if isinstance(timeout, (int, float)) and timeout > 0 else 0.0


def _join(real: Callable[..., None], thread: Any, *args: object, **kwargs: object) -> None:
    party = party_of(thread)
    wait = guarded(_join_wait, thread, party, timeout_among(args, kwargs)) if _native.started() else None
    wait_during(lambda: real(thread, *args, **kwargs), wait, lambda: party is None or party.id in parties.ended)


def _join_wait(thread: Any, party: parties.Party | None, timeout: float | None) -> _native.Wait | None:
    if timeout == 0 or sys.is_finalizing() or (party and party.id in parties.left_by_fork):
        return None
    if party and party.id == _native.thread_id():  # The real call raises.
        return None
    if party and _exiting != get_ident() and native.is_waiting():  # Whoever recorded that wait knows more.
        return None
    kind = "shutdown" if _exiting == get_ident() else "join"
    ends = [party.end] if party and party.end else []
    if (stands_for := STAND_INS.get(type(thread).__name__)) and (node := stands_for(thread)):
        return new_wait(kind, [node], name="a pool", timeout=timeout, provable=False)
    name = str(getattr(thread, "_name", ""))
    return new_wait(kind, ends, name=name, timeout=timeout, provable=bool(ends))


def _shut_down(real: Callable[[], None], threading: Any) -> None:
    global _exiting
    _exiting = get_ident()
    if _native.started():
        guarded(parties.record_uncaught)
    wait_during(real, guarded(_exit_wait, threading) if _native.started() else None, lambda: True)
    if _native.started():
        guarded(parties.record_exit_handlers)


def _exit_wait(threading: Any) -> _native.Wait | None:
    threads = [thread for ident, thread in threading._active.copy().items() if ident != get_ident()]
    lasting = [party_of(thread) for thread in threads if not thread._daemonic]
    if not lasting:
        return None
    ends = [party.end for party in lasting if party and party.end][:MOST_EDGES]
    name = next((party.name for party in lasting if party), "a thread") if len(lasting) == 1 else "its threads"
    return new_wait("shutdown", ends, name=name, provable=bool(ends))
