"""Whether a turn of a loop, from one pause to the next, left the loop's state as it found it.

The state is the variables of the loop's frames, the globals that its code names, what those lead to, and whatever its
calls returned. csrc/agent/turns.h says when a turn is traced.
"""

from __future__ import annotations

import _thread
import os
import sys
import time
from itertools import pairwise

from hangsafe import _native
from hangsafe._base import marks, settings
from hangsafe._native import agent as native
from hangsafe._record.agent.branches import LEAVES, is_a_for_loop, ways_not_taken
from hangsafe._record.agent.references import stack_of
from hangsafe._record.agent.wrapping import AGENT, STANDARD_LIBRARY, guarded, is_standard, place_of, standard_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType, FrameType
    from typing import Any

    Event = tuple[str, CodeType, int, int, int, Any]  # What, code, depth, line, offset and detail.

# By a class's module and name: what a loop that polls one of its objects is waiting for.
POLLED: dict[tuple[str, str], Callable[[Any], object]] = {}

# By package: whether the loop of its that these frames are in does nothing but try a file lock, with no end.
LOCK_LOOPS: dict[str, Callable[[list[FrameType]], bool]] = {}

_LOGGING = STANDARD_LIBRARY + "logging" + os.sep
_LOOKS = {"waitpid": marks.FOR_CHILD, "waitid": marks.FOR_CHILD, "flock": marks.FOR_LOCK, "lockf": marks.FOR_LOCK}
_WRITES = {"write", "writelines", "pwrite", "send", "sendall", "sendto"}
_SYSTEM = {"posix", "io", "_io", "_socket", "_sqlite3"}
_DATES = {("datetime", "now"), ("datetime", "utcnow"), ("datetime", "today")}
_MOST_PLACES = 32
_TURNS_IN_A_ROW = 8
_REST_STALLS = 0.1

_local = _thread._local()


class Loop:
    """The turns of one thread or task."""

    def __init__(self) -> None:
        self.state, self.news = marks.NEW, ""
        self.site, self.looks_for = 0, marks.FOR_NOTHING
        self.polled: list[object] = []
        self.cpu = 1.0  # Seconds that the turn took, if that is known.
        self._digests: dict[object, dict[str, int]] = {}  # By the place of the pause.
        self._in_a_row: list[object] = []

    def end_turn(self, events: list[Event] | None, frames: list[FrameType]) -> float:
        """`frames` are those of the pause, innermost first. Returns how long the loop need not be traced for."""
        place = tuple((id(frame.f_code), frame.f_lineno) for frame in frames)
        self.state, self.news = self._compare(events, frames, place) if events else (marks.MOVED, "it computes")
        # A loop may pause in several places, and any of its stretches may be the one that gets somewhere.
        is_round = place in self._in_a_row or len(self._in_a_row) >= _TURNS_IN_A_ROW
        self._in_a_row = [] if is_round or self.state in (marks.MOVED, marks.OPAQUE) else [*self._in_a_row, place]
        return 0.0 if self._in_a_row else settings.current().stall_after * _REST_STALLS

    def _compare(self, events: list[Event], frames: list[FrameType], place: object) -> tuple[str, str]:
        events = list(_without_logging(events))
        lines: dict[CodeType, dict[int, int]] = {}  # Those that were run, by offset.
        for what, code, _, line, offset, _ in events:
            if what == "line":
                lines.setdefault(code, {})[offset] = line
        went_round = [each for each in frames if {*lines.get(each.f_code, {}).values()} - {each.f_lineno}]
        if not (ran := went_round or [each for each in frames if each.f_code in lines]):
            return marks.OPAQUE, "native code drives it"
        loop = ran[-1]
        self.site = _native.site(loop.f_code.co_filename, min(lines[loop.f_code].values()), loop.f_code.co_name)
        # What the standard library does inside a call is its own affair, unless the loop is there too.
        own = {code: run for code, run in lines.items() if code is loop.f_code or not is_standard(code)}
        calls: list[Any] = [(code, *detail) for what, code, _, _, _, detail in events if what == "native"]
        looks = [_LOOKS[name] for _, _, name, _ in calls if name in _LOOKS]
        asks = any(module in _SYSTEM and owner not in map(id, _streams()) for _, module, _, owner in calls)
        self.looks_for = looks[0] if looks else marks.FOR_SOMETHING if asks else marks.FOR_NOTHING
        is_endless = LOCK_LOOPS.get(place_of(loop)[0].partition(".")[0])
        if is_endless and self.looks_for == marks.FOR_LOCK and is_endless(frames):
            return marks.SAME, ""

        state = self._state(events, [each for each in frames if each is loop or not is_standard(each.f_code)], own)
        before, is_first = self._digests.get(place), not self._digests
        if len(self._digests) >= _MOST_PLACES:
            del self._digests[next(iter(self._digests))]
        self._digests[place] = state or {}
        if changed := [name for name in state or () if before and state and before.get(name) != state[name]]:
            return marks.MOVED, f"{changed[0]} changes"
        if any(is_a_for_loop(each.f_code, lines[each.f_code]) for each in frames if each.f_code in lines):
            return marks.MOVED, "it takes the next item"
        if any(
            name in _WRITES and owner not in map(id, _streams())
            for _, module, name, owner in calls
            if module != "builtins"
        ):
            return marks.MOVED, "it writes"
        timed = _reads_clock(calls, own) and [
            way for code, run in own.items() for way in ways_not_taken(code, {*run.values()})
        ]
        if timed and LEAVES in timed:
            return marks.MOVED, "it watches the clock"
        for _, module, _, _ in calls:
            if (package := module.partition(".")[0]) not in sys.stdlib_module_names and package != "hangsafe":
                return marks.OPAQUE, f"it calls native code in {package or 'a library'}"
        if state is None:
            return marks.OPAQUE, "not all of its state can be read"
        if before is None:
            return (marks.NEW, "") if is_first else (marks.MOVED, "it goes on")
        return (marks.PERIODIC, "it watches the clock") if timed else (marks.SAME, "")

    def _state(self, events: list[Event], frames: list[FrameType], own: dict[CodeType, Any]) -> dict[str, int] | None:
        roots: dict[str, list[object]] = {}
        for frame in frames:
            for name, value in native.variables_of(frame).items():
                roots.setdefault(name, []).append(value)
        namespaces = {frame.f_code: frame.f_globals for frame in frames}
        namespaces |= {code: namespace for what, code, _, _, _, (_, namespace) in _calls(events) if code in own}
        for code, namespace in namespaces.items():
            for name in code.co_names:
                if name in namespace:
                    roots.setdefault(name, []).append(dict.get(namespace, name))
        names = list({name for code in own for name in code.co_names})
        polled: dict[int, object] = dict.fromkeys(first for _, code, _, _, _, (first, _) in _calls(events))
        digests = native.digest_state(list(roots.values()), names, _not_state(), polled)
        finders = (
            (POLLED.get((standard_name(kind.__module__), kind.__name__)), each)
            for each, kind in _classes(polled.values())
        )
        self.polled = [target for find, each in finders if find and (target := find(each))]
        if digests is None:
            return None
        state = dict(zip(roots, digests, strict=True))
        for (what, code, _, _, _, value), (_, caller, *_) in pairwise(events):
            if (what == "return" and caller in own) or (what == "result" and code in own):
                function, value = value if what == "result" else (code.co_name, value)
                name = f"what {function}() returns"
                state[name] = hash((state.get(name), value))
        return state


class Record:
    """The journal's node for one thread's turns, and for the time that the agent has taken of that thread."""

    def __init__(self) -> None:
        self._node, self._spent_ns, self._is_busy = _native.Node("turn", provable=False), 0, False
        self._turn = f"{marks.NEW} 0 {marks.FOR_NOTHING} 0"

    def show(self, loop: Loop) -> None:
        node = self._node
        node.name, self._turn = loop.news, f"{loop.state} {time.monotonic_ns()} {loop.looks_for} {int(loop.cpu * 1e9)}"
        native.place(node, loop.site)
        node.clear()
        for target in loop.polled[:16]:
            node.hold(target, 0)  # type: ignore[arg-type]
        if loop.state == marks.MOVED:
            node.progress()

    def charge(self, function: Callable[..., Any], *args: object) -> Any:
        began, self._is_busy = time.thread_time_ns(), True
        self._publish()
        try:
            return function(*args)
        finally:
            self._spent_ns, self._is_busy = self._spent_ns + time.thread_time_ns() - began, False
            self._publish()

    def _publish(self) -> None:
        words = f"{_native.thread_id()} {self._turn} {self._spent_ns} {self._is_busy:d}"
        self._node.detail = marks.mark(marks.TURN, words)
        self._node.publish()


def own_record() -> Record:
    return vars(_local).get("record") or vars(_local).setdefault("record", Record())


def after_fork() -> None:
    vars(_local).clear()


def as_agent(function: Callable[..., Any], *args: object) -> Any:
    """Call the agent's own code, whose work a watcher must not take for the program's."""
    return guarded(lambda: own_record().charge(function, *args))


def end_turn(events: list[Event] | None, cpu: float) -> float | None:
    return as_agent(_end_turn, events, cpu)


def _end_turn(events: list[Event] | None, cpu: float) -> float:
    loop = vars(_local).setdefault("loop", Loop())
    loop.cpu = cpu
    frames = [each for each in stack_of(sys._getframe(1)) if not each.f_code.co_filename.startswith(AGENT)]
    rest = loop.end_turn(events, frames)
    own_record().show(loop)
    loop.polled = []
    return rest


def _calls(events: list[Event]) -> Iterator[Event]:
    return (event for event in events if event[0] == "call")


def _classes(things: Any) -> Iterator[tuple[object, type]]:
    return ((thing, kind) for thing in things if thing is not None for kind in type(thing).__mro__)


def _without_logging(events: list[Event]) -> Iterator[Event]:
    """To say something is not to get anywhere. The agent's own wrappers are left out too."""
    inside: int | None = None
    for event in events:
        what, code, depth = event[:3]
        if inside is None and what == "call" and code.co_filename.startswith(_LOGGING):
            inside = depth
        elif inside is None and not code.co_filename.startswith(AGENT):
            yield event
        elif what == "return" and depth == inside:
            inside = None


def _streams() -> list[object]:
    streams = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    return streams + [native.plain_attribute(each, "buffer") for each in streams]


def _not_state() -> list[object]:
    return [*_streams(), _thread.LockType, _thread.RLock]


def _reads_clock(calls: list[tuple[CodeType, str, str, int]], own: dict[CodeType, Any]) -> bool:
    return any(
        (module == "time" and name != "sleep") or (module, name) in _DATES
        for code, module, name, _ in calls
        if code in own
    )
