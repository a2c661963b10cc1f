"""A verdict with the part of the graph that it is about, from the native judge or from a frozen snapshot."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from hangsafe import _native

from .graph import Graph, Node
from .inside import stacks_from
from .streams import describe_streams

if TYPE_CHECKING:
    from hangsafe._native import Finding, Snapshot


@dataclass
class Hang:
    verdict: str
    graph: Graph
    waiters: list[Node]
    roots: list[Node]  # a deadlock's core, else the root blockers
    quiet_for: float | None = None

    def __post_init__(self) -> None:
        # The story is told from the main thread if it is among the waiters, since that is the wait that people see.
        self.waiters.sort(key=lambda node: (node.data.get("tid") != node.pid, -self.graph.waited(node)))
        order = {node: number for number, node in enumerate(self.graph.reach(self.waiters[:1]))}
        self.roots.sort(key=lambda node: order.get(node, len(order)))
        self.standing_streams = describe_streams(self.graph)
        if self.verdict == "slow":
            self.roots.sort(key=lambda node: not node.excuse)

    @classmethod
    def found(cls, finding: Finding, graph: Graph) -> Hang:
        roots = graph.find(finding["roots"])
        waiters = graph.find(finding["waiters"]) or graph.waiting_for(roots) or roots[:1]
        return cls(finding["verdict"], graph, waiters, roots or waiters[:1], finding["quiet_for"])

    @cached_property
    def reached(self) -> dict[Node, Node | None]:
        """What the waiters wait for, each with the node before it on a shortest way from the first that gets there."""
        from_any = dict.fromkeys(self.roots) | self.graph.reach(self.waiters)
        return from_any | self.graph.reach(self.waiters[:1])

    @cached_property
    def ops(self) -> list[Node]:
        """The engine's, among those reached."""
        return [node for node in self.reached if node.kind == "op"]

    @cached_property
    def is_cycle(self) -> bool:
        roots = set(self.roots)
        return any(blocker in roots for root in roots for blocker in self.graph.blockers(root))

    @property
    def seconds(self) -> float:
        """Since a deadlock closed, a stall last moved, or a slow wait began."""
        if self.verdict == "deadlock":
            closers = [root for root in self.roots if root.wait] or self.waiters
            return min(map(self.graph.waited, closers))
        if self.verdict == "stalled" and self.quiet_for is not None:
            return self.quiet_for
        return max(map(self.graph.waited, self.waiters))

    @property
    def identity(self) -> Hashable | None:
        """Equal for hangs that should share one report. None for a stall, which may clear and then come back."""
        if self.verdict == "slow":
            return self.waiters[0].site  # a loop of long steps
        if self.verdict == "stalled":
            return next((node.id for node in self.waiters if _is_exiting(node)), None)  # seen both live and frozen
        # So is a deadlock, and others may have come to wait behind it in between.
        waiting = [root for root in self.roots if root.wait] or self.roots
        return frozenset((root.id, root.wait["serial"] if root.wait else 0) for root in waiting)


def _is_exiting(node: Node) -> bool:
    return node.wait is not None and node.wait["kind"] == "exit"


def frozen_hangs(snapshot: Snapshot) -> list[Hang]:
    """The hangs in a frozen snapshot, the victim's first. None, if it took other processes' evidence to see one."""
    graph = Graph(snapshot["now_ns"])
    graph.add(snapshot["pid"], snapshot["nodes"])
    graph.stacks = stacks_from(snapshot["pid"], snapshot.get("stacks"))
    solution, incident = _native.solve(snapshot["nodes"]), snapshot["incident"]
    if incident and incident["verdict"] == "stalled":
        exiting = [node for node in graph.nodes.values() if _is_exiting(node)]
        reached = graph.reach(exiting)
        roots = [root for ids in solution["roots"] for root in graph.find(ids) if root in reached]
        return [Hang("stalled", graph, exiting, roots)] if roots else []

    stuck = set(solution["deadlocked"])
    hangs = []
    for core in map(graph.find, solution["cores"]):
        if waiters := [node for node in graph.waiting_for(core) if node.id in stuck]:
            hangs.append(Hang("deadlock", graph, waiters, core))
    victim = incident["victim"] if incident else None
    return sorted(hangs, key=lambda hang: all(node.wait and node.wait["serial"] != victim for node in hang.waiters))
