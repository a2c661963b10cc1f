"""What will go off by itself: a signal that is due, or an event loop's next timer."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys
import time

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._native import agent as native
from hangsafe._record.agent import parties
from hangsafe._record.agent.wrapping import around, guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Timer:
    """`is_own` says that it may end its thread's own wait, as a timeout does."""

    def __init__(self, kind: str, is_own: bool) -> None:
        self._node, self._is_own, self._due = _native.Node("timer", kind, provable=False), is_own, 0.0

    def set(self, thread: int, due: float, repeats: bool = False) -> None:
        """`due` is by time.monotonic(), and 0 for never."""
        if due != self._due or not self._node.detail:
            self._due = due
            words = thread, time.monotonic_ns(), int(min(due, 1e9) * 1e9), int(self._is_own), int(repeats)
            self._node.detail = marks.mark(marks.TIMER, " ".join(map(str, words)))
        self._node.publish()


_alarm: Timer | None = None
_handlers: _native.Node | None = None
_probed: _native.Node | None = None


def install() -> None:
    if native.is_main_thread() and _signal.getsignal(marks.PROBE_SIGNAL) == _signal.SIG_DFL:
        _signal.signal(marks.PROBE_SIGNAL, native.trace_spin)
        _signal.siginterrupt(marks.PROBE_SIGNAL, False)
    for name in "alarm", "setitimer", "signal":
        real = getattr(_signal, name)
        around(_signal, name, _changes_signals)
        if getattr(sys.modules.get("signal"), name, None) is real:
            setattr(sys.modules["signal"], name, getattr(_signal, name))
    record_signals()


def alarm_is_armed() -> bool:
    """An alarm with no handler ends the process, not a wait."""
    return _signal.getitimer(_signal.ITIMER_REAL)[0] > 0 and callable(_signal.getsignal(_signal.SIGALRM))


def record_signals() -> None:
    global _alarm, _handlers, _probed
    _alarm = Timer("alarm", is_own=True) if alarm_is_armed() else None
    if _alarm:
        left, interval = _signal.getitimer(_signal.ITIMER_REAL)
        _alarm.set(parties.main_thread, time.monotonic() + left, repeats=interval > 0)
    handlers = (_signal.getsignal(number) for number in range(1, _signal.NSIG))
    has_any = any(
        callable(each) and each is not _signal.default_int_handler and each is not native.trace_spin
        for each in handlers
    )
    _handlers = parties.fact(marks.HANDLERS) if has_any else None
    _probed = parties.fact(marks.PROBED) if _signal.getsignal(marks.PROBE_SIGNAL) is native.trace_spin else None


def _changes_signals(real: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    result = real(*args, **kwargs)
    if _native.started() and not sys.is_finalizing():
        guarded(record_signals)
    return result
