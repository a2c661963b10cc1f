"""Puts what is seen from outside into the graph, for the leads and for every thread that a wait leads to."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hangsafe import _native
from hangsafe._diagnosis.graph import Graph, Node
from hangsafe._diagnosis.vocabulary import listed

from .. import procfs
from .ends import End, Ends
from .loops import sets_a_time
from .nodes import new_node, thread_node
from .patience import Patience, Seen
from .processes import Observed
from .spins import spinner_for
from .threads import Thread
from .tree import Tree

if TYPE_CHECKING:
    from hangsafe._native import WaitData

_BETWEEN_TASKS = ("event", "condition", "queue", "semaphore")
_NEVER_FOR_CLIENTS = ("connection", "lock", "semaphore", "barrier", "queue-room", "queue-tasks")
_RETRY_LIBRARY = re.compile(r"tenacity|backoff|stamina|retr(y|ies)", re.IGNORECASE)


class Memory:
    """What has to outlast one graph."""

    def __init__(self) -> None:
        self.ends: dict[Thread, list[End]] = {}  # good until the next sample
        self.progress: dict[int, int] = {}
        self.latest_work: dict[int, float] = {}
        self.activity: dict[int, int] = {}
        self.patience = Patience()


class Edges:
    """Made for one graph."""

    def __init__(self, graph: Graph, tree: Tree, memory: Memory, now: float) -> None:
        self._graph, self._tree, self._memory, self._now = graph, tree, memory, now
        self._stall_after = tree.stall_after
        self._leads = {thread for _, thread in tree.leads()}
        self._threads: dict[Node, tuple[Observed, Thread]] = {}
        self._nodes: dict[Thread, Node] = {}
        self._open_ended: set[Node] = set()
        self._counted: set[Node] = set()  # those whose activity includes others' work
        by_id = {
            (process.pid, tid): (process, thread)
            for process in tree.members.values()
            for thread in process.threads.values()
            for tid in (thread.tid, thread.own_id)
        }
        for node in graph.nodes.values():
            found = by_id.get((node.pid, node.data.get("tid", 0)))
            if found and node.kind == "thread" and not node.gone:
                self._threads[node], self._nodes[found[1]] = found, node
            elif node.kind == "world" and node.pid in tree.members:
                node.data["progress"] = tree.members[node.pid].gpu.changes  # for its collectives on the GPU
        self._waiting = {thread for thread, node in self._nodes.items() if node.wait and not self._pauses(node.wait)}

    def _pauses(self, wait: WaitData) -> bool:
        """Whether a thread may well be working between such waits. In others it may spin."""
        return wait["kind"] in _BETWEEN_TASKS and bool(wait["deadline_ns"] or wait["seconds"] < self._stall_after / 2)

    def add(self) -> None:
        graph = self._graph
        leads = [self._node_of(process, thread) for process, thread in self._tree.leads()]
        queue = [*leads, *(node for node in graph.nodes.values() if node.wait and not node.data.get("idle"))]
        seen: set[Node] = set()
        for node in queue:
            if node not in seen:
                seen.add(node)
                if node in self._threads:
                    self._fill(node, *self._threads[node])
                elif "open_ended" in node.facts and node.kind not in ("lock", "semaphore"):
                    self._drop_heartbeats(node)
                queue += graph.blockers(node)
        for node in self._counted:
            work = int(self._memory.latest_work.get(node.id, 0.0) * 1000)
            node.data["activity"] = node.data.get("activity", 0) + work
        waiters = [node for node in seen if node.wait and not node.data.get("idle")]
        evidence = Seen(graph, self._job(), self._threads, self._open_ended, self._ends, self._now, self._stall_after)
        self._memory.patience.allow_for_timers(waiters, evidence)
        self._memory.latest_work = {node.id: self._memory.latest_work.get(node.id, 0.0) for node in seen}
        self._memory.activity = {node.id: node.data.get("activity", 0) for node in seen if node in self._threads}
        self._memory.progress = {node.id: node.data.get("progress", 0) for node in self._threads}

    def _node_of(self, process: Observed, thread: Thread) -> Node:
        if thread not in self._nodes:
            if process.sampled_at < self._now - self._stall_after / 15 and process.pid not in self._tree.members:
                process.sample(self._now, self._tree.files)
            node = self._nodes[thread] = thread_node(self._graph, process.pid, thread.tid)
            self._threads[node] = process, thread
        return self._nodes[thread]

    def _drop_heartbeats(self, guessed: Node) -> None:
        """A thread that only logs may be able to get at a queue or event, but it will not end a wait for it."""
        for ender in self._graph.blockers(guessed):
            if ender in self._threads:
                process, thread = self._threads[ender]
                if thread.call.kind == "sleep" or (ender.wait and ender.wait["deadline_ns"]):
                    process.stack(thread, self._now)
                if thread.is_heartbeat:
                    guessed.point_to([each for each in self._graph.blockers(guessed) if each is not ender])

    def _fill(self, node: Node, process: Observed, thread: Thread) -> None:
        progress = node.data.get("progress", 0)
        if self._memory.progress.get(node.id, progress) != progress:
            thread.moved(self._now)
        if thread.call.kind == "stopped":
            self._stopped(node, process, thread)
        elif node.wait:
            self._recorded_wait(node, process, thread)
        elif node.excuse != "work" and not node.data.get("expected_for"):
            self._unrecorded(node, process, thread)

    def _recorded_wait(self, node: Node, process: Observed, thread: Thread) -> None:
        assert node.wait
        # Any change is taken for progress, so the count must not jump as the thread enters a recorded wait.
        node.data["activity"] = self._memory.activity.get(node.id, 0)
        if node.facts.get("only_if_lead") and self._leads and thread not in self._leads:
            node.data["idle"] = True  # a helper program's main thread
        if thread in self._leads and thread.tries > 1:
            # A loop that takes turns between a timed wait and a sleep is one wait.
            node.wait["since_ns"] = min(node.wait["since_ns"], int(thread.quiet_since * 1e9))
        if thread.call.kind == "poll" and any(end.idle for end in self._ends(process, thread)):
            node.data["idle"] = node.data.get("idle") or self._may_await_clients(node)

    def _may_await_clients(self, loop: Node) -> bool:
        """Of an event loop that also listens. Its main task may be a client, or in a wait that no client would end."""
        queue = self._graph.blockers(loop)
        for node in queue:
            queue += [each for each in self._graph.blockers(node) if node.kind == "task" and each not in queue]
        last = [node for node in queue if node.kind != "task" or not self._graph.blockers(node)]
        return any(node.kind not in _NEVER_FOR_CLIENTS for node in last) or not last

    def _unrecorded(self, node: Node, process: Observed, thread: Thread) -> None:
        self._name(node, process, thread)
        node.data["activity"] = thread.moves
        self._counted.add(node)
        if spinner := spinner_for(process, thread, self._now):
            self._locate(node, process, thread)
            self._gpu(node, process, spinner)
            return
        watched_for = self._now - thread.quiet_since
        # One that was first sampled when someone had long been waiting for it need not be watched as long again.
        settled = thread not in self._leads and not thread.moves and thread.sampled_at > thread.ran_at
        is_quiet = settled or watched_for >= self._stall_after / 4
        ends = self._ends(process, thread) if is_quiet else []
        if not process.is_python and thread.tid == process.pid:
            # Which of its threads does the work is not known.
            node.data["activity"] = sum(each.moves for each in process.threads.values())
        if not ends:
            if is_quiet and thread.call.kind == "unknown":
                self._count_work(node, self._job())
            elif thread in self._leads:
                self._busy_lead(node, process, thread)
            self._count_work(node, self._tree.below([process]).values(), but=process)
            return

        self._locate(node, process, thread)
        if process.stacks_are_coming:
            node.data["expected_for"] = 1.0
        label = listed([end.label for end in ends], 2).replace(" and ", " or ")
        idle = thread not in self._leads or any(end.idle for end in ends)
        self._wait(node, thread, ends[0].kind, label, idle)
        node.data["excuse"] = next((end.excuse for end in ends if end.excuse), "")
        if node.excuse:
            node.facts.pop("doing")
            if node.excuse == "work":
                node.facts["doing"] = f"is serving, and waits for {label}"
            return
        self._note_limits(node, process, thread)
        for end in ends:
            if end.parties:
                node.data["targets"].append(self._end_node(process, thread, end).id)
            else:
                self._leads_nowhere(node, process, thread, end)

    def _note_limits(self, node: Node, process: Observed, thread: Thread) -> None:
        stack = process.last_stack(thread)
        if not (thread.call.timed and thread.tries > 1 and stack and stack.loop and stack.site):
            return
        if stack.pauses_on_purpose or thread.call.kind == "poll":
            # A library's loop has a limit only if its caller has given one.
            has_limit = stack.loop.site.is_users or sets_a_time(process.pid, stack.site)
            is_policy = not stack.loop.site.is_users and _RETRY_LIBRARY.search(
                stack.loop.site.file.split("-packages")[-1]
            )
            may_give_up = (stack.loop.limited and has_limit) or bool(is_policy)
            node.facts.update(may_give_up=may_give_up, periodic=stack.loop.periodic)

    def _leads_nowhere(self, node: Node, process: Observed, thread: Thread, end: End) -> None:
        """The thread is itself a root blocker, unless another of its ends leads on."""
        node.facts.setdefault("outside", end.cause)
        node.facts.setdefault("remark", end.remark)
        stack = process.last_stack(thread)
        if end.kind == "poll" and stack and stack.loop:
            node.facts["loop"] = stack.loop.site
        # A poller holds it now and then, as any thread does.
        node.facts["keeps_gil"] = bool(stack and stack.holds_gil and not thread.call.timed and len(process.threads) > 1)
        if end.helpers == "job":
            self._count_work(node, self._job())
        if end.peer:
            if end.peer.pid not in self._tree.members:
                self._node_of(end.peer, end.peer.thread(end.peer.pid, self._now))
            self._count_work(node, self._tree.below([end.peer]).values())
        if end.helpers != "nobody":
            self._open_ended.add(node)

    def _end_node(self, process: Observed, thread: Thread, end: End) -> Node:
        node = new_node(self._graph, process.pid, end.kind, end.label, thread.tid, end.label)
        node.facts.update(label=end.label, outside=end.cause)
        node.data.update({"mode": "any", "targets": [self._node_of(*party).id for party in end.parties]})
        # The other end is a process, and any of its threads or children may be the one that gets there.
        others = {each for each, _ in end.parties if each is not process}
        self._count_work(node, self._tree.below(others).values() if others else [], but=process)
        return node

    def _gpu(self, node: Node, process: Observed, thread: Thread) -> None:
        gpu = new_node(self._graph, process.pid, "gpu", thread.call.name, process.pid)
        gpu.facts.update(label="the GPU", doing=f"has not let {thread.call.name} return")
        # The kernel may be a collective's, waiting for a rank that is still at work.
        others = (pair for pair in self._tree.leads() if pair[0] is not process)
        gpu.data["activity"] = sum(lead.moves + each.gpu.changes for each, lead in others)
        self._wait(node, thread, "gpu-sync", thread.call.name, idle=False)
        node.facts["awaited"] = f"the GPU in {thread.call.name}"
        node.data.update({"targets": [gpu.id], "excuse": ""})

    def _busy_lead(self, node: Node, process: Observed, thread: Thread) -> None:
        stack = process.last_stack(thread)
        if thread.spinning_since and stack and stack.loop:
            self._locate(node, process, thread)
            self._wait(node, thread, "spin", "a condition that it tests in a busy loop", idle=False)
            assert node.wait
            node.wait.update(
                {"since_ns": int(thread.spinning_since * 1e9), "seconds": self._now - thread.spinning_since}
            )
            node.facts.update(outside="spin-loop", loop=stack.loop.site)

    def _stopped(self, node: Node, process: Observed, thread: Thread) -> None:
        if node.wait and node.id in _native.solve(self._graph.data())["deadlocked"]:
            return  # the proof holds whether or not it runs
        self._name(node, process, thread)
        self._locate(node, process, thread)
        is_lead = thread in self._leads
        self._wait(node, thread, "stopped", "its process to be continued", idle=not is_lead)
        node.facts.update(outside="process-stopped", doing=f"is stopped by {thread.call.name} (pid {process.pid})")
        has_terminal = procfs.read(process.pid, "stat").rpartition(")")[2].split()[4:5] != ["0"]
        by_a_person = thread.call.name != "SIGSTOP" or (process.process == self._tree.root and has_terminal)
        node.data.update({"excuse": "terminal" if by_a_person else "", "activity": thread.moves})

    def _ends(self, process: Observed, thread: Thread) -> list[End]:
        if thread not in self._memory.ends:
            self._memory.ends[thread] = Ends(self._tree, self._now).of(process, thread)
        return self._memory.ends[thread]

    def _wait(self, node: Node, thread: Thread, kind: str, awaited: str, idle: bool) -> None:
        seconds = self._now - thread.quiet_since
        wait: WaitData = {
            "serial": 0,
            "kind": kind,
            "name": awaited,
            "site": None,
            "since_ns": int(thread.quiet_since * 1e9),
            "seconds": seconds,
            "quiet_for": seconds,
            "deadline_ns": None,
            "raisable": False,
        }
        node.data.update({"wait": wait, "idle": idle, "targets": [], "mode": "any", "provable": False})
        node.facts["awaited"] = awaited
        node.facts.setdefault("doing", f"waits for {awaited}")

    def _name(self, node: Node, process: Observed, thread: Thread) -> None:
        if not process.is_python:
            node.data["name"] = process.name
        elif node.name == f"thread {thread.tid}" and (stack := process.last_stack(thread)):
            node.data["name"] = stack.name

    def _locate(self, node: Node, process: Observed, thread: Thread) -> None:
        stack = process.stack(thread, self._now)
        node.seen_at = stack.site if stack else node.seen_at

    def _job(self) -> list[Observed]:
        return [each for each in self._tree.members.values() if each.pid not in self._tree.launchers]

    def _count_work(self, node: Node, processes: Iterable[Observed], but: Observed | None = None) -> None:
        """Makes real work anywhere in these processes count as the node's progress."""
        latest = 0.0
        for process in processes:
            if process is not but:
                free = (each for each in process.threads.values() if each not in self._waiting)
                latest = max(latest, process.worked_at, *(each.notable_at for each in free))
        self._memory.latest_work[node.id] = max(latest, self._memory.latest_work.get(node.id, 0.0))
        self._counted.add(node)
