"""One job's wait graph. Every source of evidence adds to it, and nothing downstream knows which source said what."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hangsafe._base import marks

from .report import Stack
from .sites import Site

if TYPE_CHECKING:
    from hangsafe._native import NodeData, WaitData
else:
    NodeData = dict[str, Any]  # as saved facts are read


@dataclass(eq=False)
class Node:
    """A node as the solver takes it, which sources may edit, and what only a report needs to know besides."""

    data: NodeData
    pid: int
    seen_at: Site | None = None  # its line by other evidence, such as a stack, for when the journal has none
    # Whatever a source tells its causes. "label", "doing" and "awaited" replace the vocabulary's words for this node.
    facts: dict[str, Any] = field(default_factory=dict)
    alias: str = ""  # its label in the hang that is being told, if its own would not do there; see `naming`

    @property
    def id(self) -> int:
        return self.data["id"]

    @property
    def kind(self) -> str:
        return self.data.get("kind", "")

    @property
    def name(self) -> str:
        return self.data.get("name", "")

    @property
    def wait(self) -> WaitData | None:
        return self.data.get("wait")

    @property
    def gone(self) -> bool:
        return self.data.get("mode") == "gone"

    @property
    def excuse(self) -> str:
        return self.data.get("excuse", "")

    @property
    def mark(self) -> tuple[str, str]:
        """The role and the text that the agent gave it, if it is the agent's."""
        return marks.read(self.data.get("detail", ""))

    @property
    def is_guess(self) -> bool:
        """Anyone may end a wait for it, and its targets are only the likely ones."""
        return self.mark[0] in (marks.OPEN, marks.SHARED)

    @property
    def stream_op(self) -> tuple[str, str, int] | None:
        """The name, file and line of the last op that a stream is known to have started."""
        stream = self.data.get("stream")
        return (stream["graph_op"] or stream["op"]) if stream else None

    @property
    def site(self) -> Site | None:
        """Where a thread waits or works, an op was pushed or launched, or an uncaught error was raised."""
        if self.kind == "thread":
            recorded = self.wait["site"] if self.wait else self.data.get("site")
            return site if recorded and not (site := Site(*recorded)).is_machinery else self.seen_at
        if self.stream_op:
            return Site(*self.stream_op[1:], function="")
        # Anything else has the line that made it, which says nothing about a hang.
        return Site(*own) if self.kind in ("op", "uncaught") and (own := self.data.get("site")) else self.seen_at

    def point_to(self, targets: list[Node]) -> None:
        sites = dict(zip(self.data.get("targets", []), self.data.get("target_sites", []), strict=False))
        self.data["targets"] = [each.id for each in targets]
        self.data["target_sites"] = [sites.get(each.id) for each in targets]

    def taken_at(self, holder: Node) -> Site | None:
        sites = dict(zip(self.data.get("targets", []), self.data.get("target_sites", []), strict=False))
        return Site(*site) if (site := sites.get(holder.id)) else None


class Graph:
    def __init__(self, now_ns: int) -> None:
        self.now_ns = now_ns
        self.nodes: dict[int, Node] = {}
        self.notes: list[str] = []  # evidence that a source could not get, for the report
        self.stacks: list[Stack] = []  # of a frozen incident, taken by the job as it was frozen

    def add(self, pid: int, nodes: Iterable[NodeData]) -> None:
        self.nodes.update((data["id"], Node(data, pid)) for data in nodes)

    def data(self) -> list[NodeData]:
        """The graph as the solver and the judge take it."""
        return [node.data for node in self.nodes.values()]

    def find(self, ids: Iterable[int]) -> list[Node]:
        return [self.nodes[number] for number in ids if number in self.nodes]

    def blockers(self, node: Node) -> list[Node]:
        return self.find(node.data.get("targets", []))

    def waited(self, node: Node) -> float:
        return max(self.now_ns - node.wait["since_ns"], 0) / 1e9 if node.wait else 0.0

    def reach(self, starts: Iterable[Node]) -> dict[Node, Node | None]:
        """Everything that the starts wait for, nearest first, each with the node through which it was reached."""
        reached: dict[Node, Node | None] = dict.fromkeys(starts)
        queue = list(reached)
        for node in queue:
            for blocker in self.blockers(node):
                if blocker not in reached:
                    reached[blocker] = node
                    queue.append(blocker)
        return reached

    def waiting_for(self, ends: Iterable[Node]) -> list[Node]:
        """The waiting threads that are among `ends` or lead to one of them."""
        waited_by: dict[Node, list[Node]] = {}
        for node in self.nodes.values():
            for blocker in self.blockers(node):
                waited_by.setdefault(blocker, []).append(node)
        found: dict[Node, None] = {}
        stack = list(ends)
        while stack:
            if (node := stack.pop()) not in found:
                found[node] = None
                stack += waited_by.get(node, [])
        return [node for node in found if node.wait and not node.data.get("idle")]
