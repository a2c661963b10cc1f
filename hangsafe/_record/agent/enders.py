"""Who is likely to end a wait for a queue, event or the like, which no thread owns.

Those are the threads that have used it and those that can get at it. They are searched for only while a watcher asks.
A verdict counts every thread as a possible ender, so what is found here shapes the words, and can only soften it.
"""

from __future__ import annotations

import time
from _functools import partial  # type: ignore[import-not-found]
from _weakref import ref

from hangsafe import _native
from hangsafe._base import marks, settings
from hangsafe._native import agent as native
from hangsafe._record.agent import parties
from hangsafe._record.agent.references import Reach, stack_of, within_reach
from hangsafe._record.agent.wrapping import AGENT, guarded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MOST_EDGES = 80
_MOST_WAITS = _MOST_THREADS = 64
_SEARCH_S = 0.01  # At a time. What is left is searched when the watcher next asks.

SURVEYS: list[Callable[[], None]] = []  # Adapters' own, for while a watcher asks.

_remembered: dict[tuple[int, str], Awaited] = {}
_reached: dict[int, Reach] = {}  # By thread id.
_reached_at = 0.0
_has_new_wait = False  # For an object that may have been made since then.


class Awaited:
    """A node that lives as long as its object, so that the tries of a timed wait lead to the same."""

    def __init__(self, thing: object, kind: str, name: str) -> None:
        self._key = id(thing)
        self._thing = ref(thing, partial(_remembered.pop, (self._key, kind)))
        self.node = _native.Node(kind, name, any_of=True, provable=False)
        self.death: parties.Death | None = None  # A task's, once it has been recorded.
        self.last_awaited: Callable[[], object] | None = None  # A task's.
        self._holders: list[Any] = []

    def point_to(self, holders: list[Any]) -> None:
        if holders != self._holders:
            self._holders = holders
            self.node.clear()
            for holder in holders[:MOST_EDGES]:
                self.node.hold(holder, 0)

    def look_for_deaths(self) -> None:
        self.point_to([death.node for death in list(parties.deaths) if self._key in death.reach])

    def look_for_enders(self, lock: object = None, remark: str = "") -> None:
        """`lock` is the one that each user of the object takes."""
        users = native.facts_of_lock(lock)[1] if lock is not None else []
        gone = [user for user in users if user in parties.ended or user in parties.left_by_fork]
        crashes = [death for death in list(parties.deaths) if self._key in death.reach or death.thread in users]
        alive = {user for user in users if user not in gone} | threads_reaching(self._key)
        self.point_to([*(death.node for death in crashes), *sorted(alive)])

        left = [parties.left_by_fork[user] for user in gone if user in parties.left_by_fork]
        if gone and not remark:
            remark = f"{parties.ended.get(gone[0], 'a thread')}, which used it, has ended"
        elif parties.programs_left_by_fork and not remark and len(alive) <= 1:
            remark = f"this process was forked, and the fork did not copy {parties.programs_left_by_fork[0]}"
        is_left = left and len(alive) <= 1
        self.node.detail = marks.mark(marks.FORKED, left[0]) if is_left else marks.mark(marks.OPEN, remark)


def awaited(thing: object, kind: str, name: Callable[[], str], detail: str = marks.mark(marks.OPEN)) -> Awaited:
    global _has_new_wait
    known = _remembered.get((id(thing), kind))
    if known is None:
        _has_new_wait = True
        known = _remembered[id(thing), kind] = Awaited(thing, kind, name())
        known.node.detail = detail
    return known


def threads_reaching(key: int) -> set[int]:
    return {thread for thread, reached in _reached.copy().items() if key in reached and thread not in parties.ended}


def survey() -> None:
    """Bring the edges of the waits that are going on up to date."""
    guarded(_search_threads)
    for find_edges in [*SURVEYS, *native.edge_finders()[:_MOST_WAITS]]:
        guarded(find_edges)


def _search_threads() -> None:
    global _reached_at, _has_new_wait
    if time.monotonic() - _reached_at > (0.5 if _has_new_wait else 2) * settings.current().stall_after:
        _reached.clear()
        _reached_at, _has_new_wait = time.monotonic(), False
    threads = list(parties.live.copy().items())
    chosen = threads[: _MOST_THREADS // 2] + threads[_MOST_THREADS // 2 :][-_MOST_THREADS // 2 :]
    if left := [(ident, party) for ident, party in chosen if party.id not in _reached]:
        frames, stop_at = native.current_frames(), time.thread_time() + _SEARCH_S
        try:
            for ident, party in left:
                stack = stack_of(frames.get(ident))
                _reached[party.id] = within_reach(
                    each for each in stack if not each.f_code.co_filename.startswith(AGENT)
                )
                if time.thread_time() > stop_at:
                    break
        finally:
            frames.clear()  # With this very frame among them, they would keep every thread's variables alive.


def after_fork() -> None:
    _remembered.clear()
    _reached.clear()
