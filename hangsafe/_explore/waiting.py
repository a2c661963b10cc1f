"""What the hooks share."""

from __future__ import annotations

from hangsafe._explore import _scheduler as scheduler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

TIMED_OUT = object()


def until(attempt: Callable[[], object], seconds: float | None, **condition: Any) -> object:
    """Calls `attempt` each time that the condition comes true, and returns its first true result.

    Otherwise TIMED_OUT, or NotImplemented once the scheduler has let go.
    """
    scheduler.sync_point()
    deadline = None if seconds is None else scheduler.deadline_after(seconds)
    while scheduler.is_controlled():
        if result := attempt():
            return result
        if seconds == 0 or not scheduler.block(deadline, **condition):
            return TIMED_OUT
    return NotImplemented


def seconds_in(timeout: float | None) -> float | None:
    if timeout is not None and not timeout >= 0:
        raise TypeError  # So that the real call objects in its own words.
    return timeout


def then_switch(real: Any, *args: object, **kwargs: object) -> object:
    """For a call that does not block, and may wake another thread."""
    result = real(*args, **kwargs)
    scheduler.sync_point()
    return result
