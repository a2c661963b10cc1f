"""Who might end a wait for a queue, event or the like, which no thread owns.

The likely ones are the threads that have used it and those that can get at it. That is a guess, so it proves nothing.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import time
from _weakref import ref

from hangsafe import _native
from hangsafe._base import marks, settings
from hangsafe._native import agent as native
from hangsafe._record.agent import parties
from hangsafe._record.agent.references import other_threads_frames, stack_of, within_reach

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# New edges count as progress, so a stall is timed from the first search for them.
FIRST_REFRESH_S = 0.25
_MOST_REMEMBERED = 512
_SEARCH_SHARE = 0.002  # Of the time, at most, goes to searching the same thread again.

_remembered: dict[tuple[int, str], Awaited] = {}
_searches: dict[int, tuple[float, set[int]]] = {}  # By thread id: until when it holds, and what was reached.


def refresh_seconds() -> float:
    """Short enough for the edges to be right by the time that a wait is overdue."""
    return max(settings.current().stall_after / 4, 0.05)


class Awaited:
    """A node that outlives each wait for its object, so that the tries of a timed wait lead to the same."""

    def __init__(self, thing: object, kind: str, name: str) -> None:
        self.thing = ref(thing)
        self.node = _native.Node(kind, name, any_of=True, provable=False)
        self.searched_at = time.monotonic() - max(refresh_seconds() - FIRST_REFRESH_S, 0)
        self.changes = 0  # Of what was noted.
        self._holders: list[Any] = []
        self._noted: Callable[[], object] | None = None

    def point_to(self, holders: list[Any]) -> None:
        if holders != self._holders:
            self._holders = holders
            self.node.clear()
            for holder in holders[:80]:
                self.node.hold(holder, 0)

    def note(self, thing: object) -> bool:
        """Whether `thing` differs from the one last noted."""
        changed = self._noted is None or self._noted() is not thing
        self._noted = None if thing is None else ref(thing)
        self.changes += changed
        return changed

    def is_due(self) -> bool:
        return time.monotonic() - self.searched_at >= 0.9 * refresh_seconds()

    def look_for_enders(self, lock: object = None, remark: str = "") -> None:
        """`lock` is the one that each user of the object takes."""
        self.searched_at = time.monotonic()
        key = id(self.thing())
        users = native.facts_of_lock(lock)[3] if lock is not None else []
        gone = [user for user in users if user in parties.ended or user in parties.left_by_fork]
        crashes = [death for death in list(parties.deaths) if key in death.reach or death.thread in users]
        alive = {user for user in users if user not in gone} | threads_reaching(key)
        self.point_to([*(death.node for death in crashes), *sorted(alive)])

        left = [parties.left_by_fork[user] for user in gone if user in parties.left_by_fork]
        # An alarm with no handler ends the process, not the wait.
        if _signal.getitimer(_signal.ITIMER_REAL)[0] > 0 and callable(_signal.getsignal(_signal.SIGALRM)):
            self.node.detail = marks.mark(marks.ALARM)
        elif left and len(alive) <= 1:
            self.node.detail = marks.mark(marks.FORKED, left[0])
        else:
            if gone and not remark:
                remark = f"{parties.ended.get(gone[0], 'a thread')}, which used it, has ended"
            self.node.detail = marks.mark(marks.OPEN, remark)


def awaited(thing: object, kind: str, name: Callable[[], str], detail: str = marks.mark(marks.OPEN)) -> Awaited:
    known = _remembered.get((id(thing), kind))
    if known is None or known.thing() is not thing:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        known = _remembered[id(thing), kind] = Awaited(thing, kind, name())
        known.node.detail = detail
    return known


def threads_reaching(key: int) -> set[int]:
    frames, now = other_threads_frames(), time.monotonic()
    threads = {party.id: frames[ident] for ident, party in parties.live.copy().items() if ident in frames}
    for thread in _searches.copy().keys() - {party.id for party in parties.live.copy().values()}:
        _searches.pop(thread, None)
    reaching = set()
    for thread, frame in threads.items():
        until, reached = _searches.get(thread, (0.0, set()))
        if now >= until:
            began = time.thread_time()
            reached = within_reach(stack_of(frame))
            rest = (time.thread_time() - began) * len(threads) / _SEARCH_SHARE
            _searches[thread] = (now + max(rest, refresh_seconds() / 2), reached)
        if key in reached:
            reaching.add(thread)
    return reaching


def after_fork() -> None:
    _remembered.clear()
    _searches.clear()
