"""Says what a blocked thread waits for. The native side asks once a lock has kept it for 20 ms.

Nearly every wait of the standard library ends in a lock, so the frames above that lock tell which wait it is.
"""

from __future__ import annotations

import sys

from hangsafe import _native
from hangsafe._base import marks, settings
from hangsafe._native import agent as native
from hangsafe._record.agent import parties
from hangsafe._record.agent.enders import awaited
from hangsafe._record.agent.references import name_of
from hangsafe._record.agent.timers import alarm_is_armed
from hangsafe._record.agent.wrapping import guarded, is_standard, place_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    # A wait to show, and what finds its edges when a watcher asks.
    Plan = tuple[_native.Wait, Callable[[], object] | None]

# By module and function. A describer gets that function's frame and variables; the outermost one is asked first.
DESCRIBERS: dict[tuple[str, str], Callable[[Blocked, dict[str, Any]], Plan | None]] = {}

# These block on a lock that guards nothing. The wrappers around them record the wait.
_NOT_MUTEXES = {("threading", "_wait_for_tstate_lock"), ("threading", "_shutdown")}


class Blocked:
    def __init__(self, primitive: object, timeout: float | None, frame: FrameType) -> None:
        self.primitive = primitive
        self.timeout = timeout
        self.frame = frame

    def wait(self, kind: str, nodes: list[_native.Node], **options: Any) -> _native.Wait:
        return new_wait(kind, nodes, timeout=self.timeout, **options)

    def for_anyone(self, kind: str, thing: object, lock: object, state: str = "", remark: str = "") -> Plan:
        """A wait that any thread could end."""
        if (asyncio := sys.modules.get("asyncio.events")) and asyncio._get_running_loop():
            remark = "it blocks its own event loop, whose tasks cannot run meanwhile"
        known = awaited(thing, f"{kind}{state}", lambda: name_of(thing, self.frame))
        return self.wait(kind, [known.node]), lambda: known.look_for_enders(lock, remark)


def slice_seconds() -> float:
    """How long a thread blocks before it looks whether a watcher asks."""
    return min(max(settings.current().stall_after / 8, 0.05), 1.0)


def new_wait(kind: str, nodes: list[_native.Node], provable: bool = True, **options: Any) -> _native.Wait:
    """One of the standard library's, which a signal handler can end by raising."""
    provable = provable and not (native.is_main_thread() and alarm_is_armed())
    return _native.Wait(kind, nodes, provable=provable, **{"idle": not parties.leads(), **options})


def describe(primitive: object, timeout: float | None) -> Plan | None:
    return guarded(_describe, primitive, timeout, sys._getframe(1).f_back)


def _describe(primitive: object, timeout: float | None, frame: FrameType | None) -> Plan | None:
    if frame is None or place_of(frame) in _NOT_MUTEXES:
        return None
    blocked = Blocked(primitive, timeout, frame)
    if type(primitive).__name__ == "SemLock":
        describer = DESCRIBERS.get(("_multiprocessing", "acquire"))
        return describer(blocked, {}) if describer else None
    if place_of(frame)[0].endswith(("importlib._bootstrap", "_frozen_importlib")):
        return _import(blocked, native.variables_of(frame).get("self"))
    is_condition = place_of(frame) == ("threading", "wait") and native.variables_of(frame).get("waiter") is primitive
    if not is_condition and not hasattr(type(primitive), "get_nowait"):
        return mutex(blocked, primitive)
    if native.is_waiting():  # Whoever recorded that wait knows more.
        return None

    callers: list[FrameType] = []
    caller: FrameType | None = frame
    while caller and is_standard(caller.f_code) and len(callers) < 6:
        callers.append(caller)
        caller = caller.f_back
    for caller in reversed(callers):
        describer = DESCRIBERS.get(place_of(caller))
        if describer and (plan := describer(blocked, native.variables_of(caller))):
            return plan
    return blocked.for_anyone("queue", primitive, None)


def mutex(blocked: Blocked, lock: object) -> Plan:
    node = native.node_of_lock(lock)
    if not node.name:
        node.name = _lock_name(lock, blocked.frame)
    holder = native.facts_of_lock(lock)[0]
    if holder in parties.left_by_fork:
        node.detail = marks.mark(marks.FORKED, parties.left_by_fork[holder])
    elif native.is_held_since_before_fork(lock):
        node.detail = marks.mark(marks.INHERITED)
    else:
        node.detail = marks.mark(marks.LOCK, parties.ended.get(holder, ""))
    if node.provable:
        return blocked.wait("lock", [node], idle=False), None
    releasers = awaited(lock, "releasers", str)
    return blocked.wait("lock", [node, releasers.node], idle=False), lambda: releasers.look_for_enders(lock)


def _lock_name(lock: object, frame: FrameType) -> str:
    """The lock inside a Condition goes by the Condition's name."""
    owner = native.variables_of(frame).get("self") if place_of(frame)[0] == "threading" else None
    return (owner is not None and name_of(owner, frame)) or name_of(lock, frame)


def _import(blocked: Blocked, module_lock: Any) -> Plan | None:
    if getattr(module_lock, "wakeup", None) is not blocked.primitive:
        return None
    node = _native.Node("import", str(module_lock.name), provable=False)
    if owner := parties.live.get(module_lock.owner):
        node.hold(owner.id, 0)
        node.provable = True
    elif module_lock.owner in parties.idents_left_by_fork:
        left = parties.idents_left_by_fork[module_lock.owner]
        node.detail = marks.mark(marks.FORKED, left.name)
        node.hold(left.id, 0)
        node.provable = True
    # Had the import just ended, its release would have come too early to wake this wait.
    node.provable = node.provable and module_lock.wakeup.locked() and module_lock.owner is not None
    return blocked.wait("import", [node], idle=False), None


def _is_a(thing: object, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__ == "threading" for kind in type(thing).__mro__)


def _threading_wait(blocked: Blocked, variables: dict[str, Any]) -> Plan:
    thing: Any = variables["self"]
    if _is_a(thing, "Barrier"):
        arrived = f"{thing._count} of its {thing._parties} parties have arrived"
        return blocked.for_anyone("barrier", thing, thing._cond._lock, remark=arrived)
    if _is_a(thing, "Event"):
        return blocked.for_anyone("event", thing, thing._cond._lock)
    return blocked.for_anyone("condition", thing, thing._lock)


def _semaphore(blocked: Blocked, variables: dict[str, Any]) -> Plan:
    return blocked.for_anyone("semaphore", variables["self"], variables["self"]._cond._lock)


def bare_future(blocked: Blocked, variables: dict[str, Any]) -> Plan:
    """One that no executor made. `futures` takes over once an executor's module is imported."""
    return blocked.for_anyone("future", variables["self"], variables["self"]._condition._lock)


def _queue(state: str) -> Callable[[Blocked, dict[str, Any]], Plan | None]:
    def describe_queue(blocked: Blocked, variables: dict[str, Any]) -> Plan:
        queue = variables["self"]
        return blocked.for_anyone("queue", queue, getattr(queue, "mutex", None), state)

    return describe_queue


DESCRIBERS.update(
    {
        ("threading", "wait"): _threading_wait,
        ("threading", "acquire"): _semaphore,
        ("concurrent.futures._base", "result"): bare_future,
        ("concurrent.futures._base", "exception"): bare_future,
        ("queue", "get"): _queue(""),
        ("queue", "put"): _queue("-room"),
        ("queue", "join"): _queue("-tasks"),
    }
)
