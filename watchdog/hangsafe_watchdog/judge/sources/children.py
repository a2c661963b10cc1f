"""The agent's edges between processes, and what is known of the multiprocessing children that have died."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field

from hangsafe._base import marks
from hangsafe._diagnosis.graph import Graph, Node
from hangsafe._diagnosis.sites import Site
from hangsafe_watchdog.evidence import procfs
from hangsafe_watchdog.evidence.journals import Journal, Journals
from hangsafe_watchdog.evidence.outside.nodes import new_node, thread_node

_MOST_DEAD = 256
_CRASHES_A_WORKER = 3
_BLAMED_FOR_NS = 60 * 10**9  # A death explains a wait that began up to this long after it.


class Marked:
    """The agent's nodes in one graph."""

    def __init__(self, graph: Graph) -> None:
        read = ((node, marks.read(node.data.get("detail", ""))) for node in graph.nodes.values())
        self.roles = {node: mark for node, mark in read if mark[0]}
        self.selves = {node.pid: node for node in self.of(marks.SELF)}
        self.parents = {
            pid: int(text) for pid, node in self.selves.items() if (text := self.roles[node][1]).isdecimal()
        }

    def of(self, *roles: str) -> list[Node]:
        return [node for node, (role, _) in self.roles.items() if role in roles]

    def role(self, node: Node) -> tuple[str, str]:
        return self.roles.get(node, ("", ""))

    def activity(self, pid: int) -> int:
        """Changes whenever the process, or one below it, computes or moves bytes."""
        return self.selves[pid].data.get("activity", 0) if pid in self.selves else 0

    def founder(self, pid: int) -> int:
        """The process at the top of its multiprocessing family."""
        for _ in self.parents:
            if pid not in self.parents:
                break
            pid = self.parents[pid]
        return pid


@dataclass
class _Dead:
    pid: int
    at_ns: int
    parent: int = 0
    name: str = ""
    pool: str = ""  # The key of the one that it worked for.
    code: int = 0
    crash: str = ""
    site: Site | None = None
    locks: dict[str, tuple[str, int, str] | None] = field(default_factory=dict)  # By key: where it took each.

    @property
    def how(self) -> str:
        if self.crash or self.code >= 0:
            return self.crash or (f"exited with code {self.code}" if self.code else "has ended")
        known = -self.code in signal.valid_signals() and -self.code < signal.SIGRTMIN
        return f"was killed by {signal.Signals(-self.code).name if known else f'signal {-self.code}'}"

    @property
    def is_untimely(self) -> bool:
        return bool(self.crash or self.locks) or self.code not in (0, -signal.SIGTERM)

    def may_have_served(self, pool: str) -> bool:
        """With no name, it left no record to tell by."""
        return not pool or not self.name or self.pool == pool

    def node(self, graph: Graph, alike: object = None) -> Node:
        """Deaths that are `alike` share a node, so that a new one is not taken for progress."""
        node = new_node(graph, self.parent or self.pid, "death", self.name, self.pid if alike is None else alike)
        node.facts.update(label=f"process {self.pid}", doing=self.how, died=self.how)
        if self.name:
            node.facts["label"] = f"process {self.name} (pid {self.pid})"
        node.facts["exit_code"] = self.code
        node.seen_at = self.site
        node.data["since_ns"] = self.at_ns
        return node


def _replacements(graph: Graph, pool: Node, marked: Marked) -> list[Node]:
    """The workers that a Pool has started since it was last looked at, in place of those that have ended."""
    known = [each for each in graph.blockers(pool) if each.kind == "process"]
    if all(each.data["targets"] for each in known):
        return []
    names = {each.name for each in known}
    children = [node for pid, node in marked.selves.items() if marked.parents.get(pid) == pool.pid]
    return [
        thread_node(graph, new.pid, new.pid) for new in children if "PoolWorker" in new.name and new.name not in names
    ]


def _born_before(graph: Graph, worker: Node, time_ns: int, marked: Marked) -> bool:
    threads = graph.blockers(worker) if worker.kind == "process" else [worker]
    return any(each.pid in marked.selves and marked.selves[each.pid].data["since_ns"] < time_ns for each in threads)


class Children:
    def __init__(self, journals: Journals) -> None:
        self._journals = journals
        self._dead: dict[int, _Dead] = {}
        self._read: set[object] = set()

    def remember_dead(self) -> None:
        """A dead child's journal is soon removed."""
        ended = [each for each in self._journals if not each.alive and each.status["role"] == "worker"]
        for journal in ended:
            if journal.path not in self._read:
                self._remember(journal)
        self._read = {each.path for each in ended}
        for pid in list(self._dead)[:-_MOST_DEAD]:
            del self._dead[pid]

    def _remember(self, journal: Journal) -> None:
        try:
            snapshot = journal.reader.snapshot()
        except (OSError, ValueError):
            return
        pid = journal.pid or snapshot["pid"]
        dead = self._dead.setdefault(pid, _Dead(pid, snapshot["now_ns"]))
        for event in snapshot["events"]:
            parent, _, name = event["text"].partition(" ")
            if event["kind"] == "child-of" and parent.isdecimal():
                dead.parent, dead.name = int(parent), name
            elif event["kind"] == "worker-of":
                dead.pool = event["text"]
            elif event["kind"] == "crash":
                dead.crash, dead.site = event["text"], Site(*event["site"]) if event["site"] else None
        for node in snapshot["nodes"]:
            role, text = marks.read(node.get("detail", ""))
            if role == marks.SELF and text.isdecimal():
                dead.parent, dead.name = int(text), node["name"]
            elif role == marks.WORKER:
                dead.pool = text
            elif role == marks.SHARED_LOCK and node["targets"]:
                dead.locks[text] = node["target_sites"][0]

    def link(self, graph: Graph, marked: Marked) -> None:
        self.remember_dead()
        self._learn_exit_codes(marked)
        # A death may also explain a wait that is only seen from outside.
        for dead in {dead.parent: dead for dead in self._dead.values() if dead.is_untimely}.values():
            dead.node(graph)
        for node in marked.of(marks.PID):
            self._link_process(graph, node, marked)
        for node in marked.of(marks.SHARED_LOCK):
            self._link_lock(graph, node, marked)
        for node in marked.of(marks.SHARED):
            founder = marked.founder(node.pid)
            family = [pid for pid in marked.selves if marked.founder(pid) == founder and pid != node.pid]
            # multiprocessing's own servers have no parent on record, and so are in no family.
            node.point_to([*self._deaths(graph, node, marked), *(thread_node(graph, pid, pid) for pid in family)])
            node.data["activity"] = sum(map(marked.activity, family))
        for node in marked.of(marks.WORKERS):
            if node.kind == "workers" and not any(each.kind == "thread" for each in graph.blockers(node)):
                working = [each for each in graph.blockers(node) if each.kind != "process" or each.data["targets"]]
                working += _replacements(graph, node, marked)
                pool = marked.roles[node][1]
                if crashes := self._crash_loop(graph, node, pool):
                    lasting = [each for each in working if _born_before(graph, each, crashes[0].at_ns, marked)]
                    node.point_to([crashes[-1].node(graph, alike=(node.id, crashes[-1].site)), *lasting])
                else:
                    node.point_to([*self._deaths(graph, node, marked, pool), *working])

    def _crash_loop(self, graph: Graph, pool: Node, key: str) -> list[_Dead]:
        """The latest deaths, if a Pool's workers die of one error as fast as it replaces them. That is not work."""
        size = sum(each.kind == "process" for each in graph.blockers(pool))
        crashes = [dead for dead in self._dead.values() if dead.parent == pool.pid and dead.crash]
        crashes = [dead for dead in crashes if dead.may_have_served(key)]
        latest = crashes[-(count := _CRASHES_A_WORKER * max(size, 1)) :]
        if len(latest) < count or len({dead.site for dead in latest}) > 1:
            return []
        goes_on = graph.now_ns - latest[-1].at_ns < max(latest[-1].at_ns - latest[0].at_ns, 10**9)
        return latest if goes_on else []

    def _learn_exit_codes(self, marked: Marked) -> None:
        for node in marked.of(marks.CHILD_EXIT):
            pid, _, code = marked.roles[node][1].partition(" ")
            if pid.isdecimal() and code.lstrip("-").isdecimal():
                dead = self._dead.setdefault(int(pid), _Dead(int(pid), node.data["since_ns"]))
                dead.parent, dead.code = node.pid, int(code)
        for dead in list(self._dead.values())[-16:]:
            # Until its parent has asked, the code is in /proc.
            fields = [] if dead.code else procfs.read(dead.pid, "stat").rpartition(")")[2].split()
            if len(fields) >= 50 and fields[0] == "Z":
                status = int(fields[49])
                dead.code = -(status & 0x7F) or status >> 8

    def _link_process(self, graph: Graph, node: Node, marked: Marked) -> None:
        text = marked.roles[node][1]
        process = procfs.Process.find(int(text)) if text.isdecimal() else None
        if process and process.state not in "ZX":
            node.point_to([thread_node(graph, process.pid, process.pid)])
            node.data.update({"provable": True, "activity": marked.activity(process.pid)})

    def _link_lock(self, graph: Graph, node: Node, marked: Marked) -> None:
        if node.data["targets"]:
            return
        founder = marked.founder(node.pid)
        for other in marked.of(marks.SHARED_LOCK):
            is_same = marked.roles[other] == marked.roles[node] and marked.founder(other.pid) == founder
            if is_same and any(holder.pid == other.pid != node.pid for holder in graph.blockers(other)):
                node.data.update({key: other.data[key] for key in ("targets", "target_sites", "provable")})  # type: ignore[typeddict-item]
                if not node.data["provable"]:
                    node.data["activity"] = marked.activity(founder)
                return
        node.data["activity"] = marked.activity(founder)
        for dead in reversed(self._dead.values()):
            if (key := marked.roles[node][1]) in dead.locks and marked.founder(dead.parent) == founder:
                node.data.update({"targets": [dead.node(graph).id], "target_sites": [dead.locks[key]], "activity": 0})
                return

    def _deaths(self, graph: Graph, node: Node, marked: Marked, pool: str = "") -> list[Node]:
        """The latest in the node's family, or among the workers of `pool`, but for those that were told to end."""
        founder = marked.founder(node.pid)
        began = min((each.wait["since_ns"] for each in graph.waiting_for([node]) if each.wait), default=graph.now_ns)
        recent = [
            dead
            for dead in self._dead.values()
            if dead.is_untimely and dead.at_ns > began - _BLAMED_FOR_NS and marked.founder(dead.parent) == founder
        ]
        recent = [dead for dead in recent if dead.may_have_served(pool)]
        return [dead.node(graph) for dead in recent[-1:]]
