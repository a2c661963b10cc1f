"""One look as a graph, with what the steps of the policy share while they draw its edges."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from hangsafe._base import marks
from hangsafe._diagnosis.facts import Look, Wanted
from hangsafe._diagnosis.graph import Graph, Node
from hangsafe._diagnosis.vocabulary import opening_label

from .processes import Job, Process
from .progress import Thread

if TYPE_CHECKING:
    from hangsafe._native import WaitData


class Scene:
    def __init__(self, look: Look, job: Job) -> None:
        self.look, self.job, self.now = look, job, look.now_ns / 1e9
        self.graph = Graph(look.now_ns)
        self.wanted = Wanted()
        self.recordings = {each.pid: each for each in look.recordings}
        self._by_role: dict[str, list[Node]] = defaultdict(list)
        self._threads: dict[tuple[int, int], Node] = {}
        self._behind: dict[Node, list[Node]] | None = None
        self._scopes: dict[tuple[int, ...], tuple[float, str]] = {}
        for recording in look.recordings:
            if recording.overflowed:
                self.graph.notes.append(
                    f"the journal of pid {recording.pid} is full, so some of its waits are missing."
                )
            for data in recording.nodes:
                node = self.graph.nodes[data["id"]] = Node(copy_of(data), recording.pid)
                self._by_role[node.mark[0]].append(node)
                if node.kind == "thread" and not node.gone:
                    self._threads[node.pid, node.data["tid"]] = node
        self.reached: dict[Node, Node | None] = {}  # by following the waits, each with the thread or task that did
        self.stuck: set[int] = set()  # the ids of the nodes that cannot finish, once the proofs are settled
        ops = (node for node in self.graph.nodes.values() if node.kind == "op")
        self.op_runners = {thread for op in ops for thread in self.graph.blockers(op)}
        job.read(look, self.graph)

    def marked(self, *roles: str) -> list[Node]:
        return [node for role in roles for node in self._by_role[role]]

    def new_node(self, pid: int, kind: str, name: str, *identity: object) -> Node:
        """One that no journal has. Its id is the same on every look, as the judge needs."""
        digest = hashlib.blake2b(repr((kind, *identity)).encode(), digest_size=8).digest()
        number = int.from_bytes(digest, "little") >> 1
        if number not in self.graph.nodes:
            self.graph.add(pid, [{"id": number, "kind": kind, "name": name, "targets": [], "provable": False}])
        return self.graph.nodes[number]

    def thread_node(self, pid: int, tid: int = 0) -> Node:
        """The journal's if there is one. By default that of the main thread."""
        tid = tid or pid
        if (pid, tid) not in self._threads:
            name, process = "MainThread" if tid == pid else f"thread {tid}", self.job.processes.get(pid)
            name = process.sample.name if process and not process.sample.is_python else name
            self._threads[pid, tid] = self.new_node(pid, "thread", name, pid, tid)
            self._threads[pid, tid].data["tid"] = tid
        return self._threads[pid, tid]

    def thread_of(self, node: Node) -> Thread | None:
        return self.job.thread(node.pid, node.data.get("tid", 0)) if node.kind == "thread" and not node.gone else None

    def below(self, *pids: int) -> list[Process]:
        return [each for pid in pids if pid in self.job.processes for each in self.job.processes[pid].subtree()]

    def count(self, node: Node, moved_at: float) -> None:
        node.data["activity"] = max(node.data.get("activity", 0), int(moved_at * 1000))
        node.data["moved_ago"] = min(node.data.get("moved_ago", math.inf), self.now - moved_at)

    def excuse(self, node: Node, why: str, excuse: str = "sleep") -> None:
        node.data["excuse"] = node.excuse or excuse
        node.facts.setdefault("why", why)

    def open_to(self, node: Node, processes: Iterable[Process]) -> None:
        """Any thread of these might end a wait for the node, so that is stalled only once they are all still."""
        scope = list(processes)
        if any(span.role == marks.SERVICE for each in scope for span in each.spans) and (
            self.job.pools or self.job.unseen_pool
        ):
            scope = self.job.members  # any of a pool's processes can send work to any other
        if (key := tuple(each.pid for each in scope)) not in self._scopes:
            self._scopes[key] = (
                max(map(_stirred_at, scope), default=0.0),
                next(filter(None, map(self._pending, scope)), ""),
            )
        moved_at, why = self._scopes[key]
        self.count(node, moved_at)
        node.facts["is_open"] = True
        if why:
            self.excuse(node, why)

    def held_up_by(self, thread: Node) -> list[Node]:
        """The threads that wait for a lock or an import of its. One may be what it is waiting for in turn."""
        if self._behind is None:
            self._behind = defaultdict(list)
            for waiter in (
                each for each in self._threads.values() if each.wait and each.wait["kind"] in ("lock", "import")
            ):
                for holder in (each for lock in self.graph.blockers(waiter) for each in self.graph.blockers(lock)):
                    self._behind[holder].append(waiter)
        return self._behind[thread]

    def leave_to_clients(self, node: Node) -> None:
        """In a server, a wait that is no part of a request may be for the next one."""
        process, waiter = self.job.processes.get(node.pid), node
        while waiter and not waiter.facts.get("is_work"):
            waiter = self.reached.get(waiter)  # type: ignore[assignment]
        has_died = any("died" in each.facts for each in self.graph.blockers(node))
        if process and process.has_clients and not waiter and not has_died:
            node.data["expected_for"] = 1.0

    def new_wait(self, kind: str, name: str, since: float, quiet_for: float = 0.0) -> WaitData:
        """One that no journal has."""
        times = {"since_ns": int(since * 1e9), "seconds": self.now - since, "quiet_for": quiet_for, "deadline_ns": None}
        return {"serial": 0, "kind": kind, "name": name, "site": None, "raisable": False, **times}  # type: ignore[typeddict-item]

    def allow_for_timers(self, node: Node, since: float) -> None:
        """For a wait whose other end is known. A timer may yet end that, or interrupt the waiter."""
        process = self.job.processes.get(node.pid)
        if process and (timer := self.timer_in(process, since)):
            self.excuse(node, self._about_to_act(timer))

    def timer_in(self, process: Process, since: float) -> Thread | None:
        return next((each for each in process.pausing if each.is_timer(since, self.now)), None)

    def _pending(self, process: Process) -> str:
        """Why the process may be about to act by itself."""
        if process.has_service and self.job.unseen_pool:
            return f"Not all the workers of {self.job.unseen_pool} can be seen, and the others may be working."
        if process.sample.has_timers and not process.is_helper:
            # The kernel lists spent ones too, so it gets the time that the longest known timer would.
            if self.job.is_near(max(_stirred_at(process), process.main.quiet_since), self.now, self.now):
                return "Native code has set a timer, which may end the wait."
        for timer in process.timers:
            if timer.repeats or self.job.is_near(timer.since, timer.due, self.now):
                return f"{'An alarm' if timer.kind == 'alarm' else 'A timer'} is about to go off, and may end the wait."
        thread = next((each for each in process.threads.values() if each.is_pending(self.now)), None)
        return self._about_to_act(thread) if thread else ""

    def _about_to_act(self, thread: Thread) -> str:
        node = self.thread_node(*thread.id)
        at = f" at {node.site}" if node.site else ""
        return f"{opening_label(node)} is pausing{at}, and may end the wait when it goes on."


def _stirred_at(process: Process) -> float:
    """Of a library's own threads only real work counts, since their housekeeping never stops."""
    own = (
        each.moved_at
        for each in process.threads.values()
        if each.node and each.state != "housekeeper" and not each.is_service and not each.only_calls_back
    )
    return max(process.worked_at, max(own, default=0.0))


def copy_of(data: Any) -> Any:
    return {**data, "wait": data.get("wait") and {**data["wait"]}}
