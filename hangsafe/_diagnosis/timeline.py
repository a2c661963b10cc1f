"""What happened last before a hang, and what a process is waiting for now."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hangsafe._diagnosis.graph import Graph, Node
from hangsafe._diagnosis.report import Event
from hangsafe._diagnosis.sites import Site
from hangsafe._diagnosis.vocabulary import awaited, label

if TYPE_CHECKING:
    from hangsafe._native import Snapshot

MAX_EVENTS = 40

_OP_EVENTS = {"running": "began to run", "awaiting-done": "began to wait for its done()"}


@dataclass(frozen=True)
class Waiting:
    node: Node
    awaited: str
    seconds: float


def events_before(graph: Graph, nodes: Iterable[Node], snapshots: Iterable[Snapshot]) -> list[Event]:
    """The journals' latest events, with the starts of these nodes' waits and ops. Oldest first."""
    events = []

    def add(time_ns: int, pid: int, kind: str, text: str, site: Site | None) -> None:
        if time_ns <= graph.now_ns:
            events.append(Event(round((graph.now_ns - time_ns) / 1e9, 6), pid, kind, text, site))

    for snapshot in snapshots:
        for each in snapshot["events"]:
            add(each["time_ns"], snapshot["pid"], each["kind"], each["text"], each["site"] and Site(*each["site"]))
    for node in nodes:
        if node.wait:
            text = f"{label(node)} began to wait for {awaited(graph, node)}"
            add(node.wait["since_ns"], node.pid, "wait", text, node.site)
        elif node.kind == "op" and (since := node.data.get("since_ns")):
            add(
                since,
                node.pid,
                "op",
                f"{label(node)} {_OP_EVENTS.get(node.data.get('state', ''), 'was pushed')}",
                node.site,
            )
    return sorted(events, key=lambda event: -event.seconds_ago)[-MAX_EVENTS:]


def graph_of(snapshot: Snapshot) -> Graph:
    """As of now, or of the last moment at which its process is known to have lived."""
    graph = Graph(snapshot["now_ns"] if snapshot["alive"] else snapshot["heartbeat_ns"])
    graph.add(snapshot["pid"], snapshot["nodes"])
    return graph


def waits_in(graph: Graph) -> list[Waiting]:
    """Longest first. Threads that wait for work are left out."""
    nodes = [node for node in graph.nodes.values() if node.wait and not node.data.get("idle")]
    return sorted((Waiting(node, awaited(graph, node), graph.waited(node)) for node in nodes), key=lambda w: -w.seconds)
