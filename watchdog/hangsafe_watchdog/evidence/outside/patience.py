"""Holds a stall back while a timeout, a retry limit, an alarm or a sleeper may be about to end the wait."""

from __future__ import annotations

import signal
from collections.abc import Callable
from dataclasses import dataclass

from hangsafe._diagnosis.graph import Graph, Node

from .. import procfs
from .ends import End
from .processes import Observed
from .threads import Thread

# Such a wait is given this many times `stall_after`.
_PATIENCE = 4


@dataclass
class Seen:
    """One look at the job."""

    graph: Graph
    processes: list[Observed]
    threads: dict[Node, tuple[Observed, Thread]]
    open_ended: set[Node]  # the unrecorded waits that anyone might end
    ends: Callable[[Observed, Thread], list[End]]
    now: float
    stall_after: float


class Patience:
    def __init__(self) -> None:
        self._deadlines: dict[tuple[int, int], float | None] = {}
        self._until: dict[int, float] = {}

    def allow_for_timers(self, waiters: list[Node], seen: Seen) -> None:
        now, stall_after = seen.now, seen.stall_after
        keys = {node: (node.id, node.wait["since_ns"]) for node in waiters if node.wait}
        self._deadlines = {key: self._deadlines.get(key, _deadline(node, seen)) for node, key in keys.items()}
        for node, key in keys.items():
            began = key[1] / 1e9
            horizon = began + _PATIENCE * stall_after
            if now - began < stall_after / 2 or now > horizon:
                continue
            first_deadline = self._deadlines[key]
            times_out = first_deadline is not None and began + stall_after / 2 < first_deadline < horizon
            if (times_out and now < (first_deadline or 0)) or _may_end_by_itself(node, horizon, seen):
                self._until[node.id] = now + stall_after / 2
        self._until = {number: until for number, until in self._until.items() if until > now}
        for node in seen.graph.find(self._until):
            node.data["expected_for"] = max(node.data.get("expected_for", 0), self._until[node.id] - now)


def _deadline(node: Node, seen: Seen) -> float | None:
    if node.wait and node.wait["deadline_ns"]:
        return node.wait["deadline_ns"] / 1e9
    thread = seen.threads[node][1] if node in seen.threads else None
    return thread.try_ends if thread and thread.tries == 1 and not node.excuse else None


def _may_end_by_itself(waiter: Node, horizon: float, seen: Seen) -> bool:
    reached = seen.graph.reach([waiter])
    if any(each.facts.get("may_give_up") for each in reached):
        return True
    guesses = (each for each in reached if "open_ended" in each.facts)
    if any(ender.facts.get("periodic") for each in guesses for ender in seen.graph.blockers(each)):
        return True
    waiting = [seen.threads[each] for each in reached if each.wait and each in seen.threads]
    if any(thread.tid == process.pid and _handles_alarm(process) for process, thread in waiting):
        return True
    is_open = any(each in seen.open_ended or _has_unknown_ender(each) for each in reached)
    # A wait for another process ends, too, when a timer kills that.
    if not is_open and len({each.pid for each in reached}) == 1:
        return False
    nodes = {thread: node for node, (_, thread) in seen.threads.items()}
    for process in seen.processes:
        for thread in process.threads.values():
            ends_at, node = thread.try_ends, nodes.get(thread)
            if ends_at and ends_at < horizon and node not in reached and not _only_wakes(node):
                if _is_timer(process, thread, ends_at, is_open, seen):
                    return True
    return False


def _handles_alarm(process: Observed) -> bool:
    """Whether one is set cannot be seen from outside. Tools such as `sort` catch every signal, only to clean up."""
    if not (process.is_python or process.name == "timeout"):
        return False
    caught = procfs.read(process.pid, "status").partition("\nSigCgt:")[2].split()[:1]
    return any(int(mask, 16) >> (signal.SIGALRM - 1) & 1 for mask in caught)


def _has_unknown_ender(node: Node) -> bool:
    is_recorded = node.kind not in ("thread", "stream", "gpu") or bool(node.wait and node.wait["serial"])
    return bool(node.facts.get("open_ended")) or (is_recorded and not node.gone and not node.data.get("targets"))


def _only_wakes(node: Node | None) -> bool:
    """A recorded wait with no timeout only wakes to check for signals."""
    return bool(node and node.wait and node.wait["serial"] and not node.wait["deadline_ns"])


def _is_timer(process: Observed, thread: Thread, ends_at: float, is_open: bool, seen: Seen) -> bool:
    """For a wait whose other end is known, only one that acts once counts."""
    if thread.call.kind == "futex" and any(end.kind == "gil" for end in seen.ends(process, thread)):
        return False
    if not process.is_python:
        return is_open and thread.tid == process.pid and thread.call.kind == "sleep" and thread.tries <= 1
    if is_open and thread.call.kind == "sleep" and ends_at - thread.try_began >= seen.stall_after / 2:
        return True
    stack = process.stack(thread, seen.now) if thread.call.kind in ("sleep", "futex") else None
    if stack is None or (thread.call.kind == "sleep" and not stack.pauses_on_purpose):
        return False
    if not any(frame.is_users for frame in stack.frames):
        return stack.is_in("/threading.py", "run") and stack.loop is None  # a threading.Timer
    if stack.loop is None:
        return True
    trickles = seen.now - thread.quiet_since < seen.stall_after / 2 and thread.moves > 1
    return is_open and (stack.loop.bounded or (trickles and not (stack.loop.heartbeat or stack.loop.repeats_itself)))
