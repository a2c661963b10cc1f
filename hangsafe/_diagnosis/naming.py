"""Gives each party of one hang a label that no other has: any process has a MainThread, and any instance its lock."""

from __future__ import annotations

from hangsafe._base import marks

from .graph import Node
from .hang import Hang
from .vocabulary import label


def tell_apart(hang: Hang) -> None:
    """Sets the nodes' aliases. Hangs may share nodes, so call it each time before one is put into words."""
    unlabelled = [node for node in hang.reached if "label" not in node.facts]
    for node in unlabelled:
        node.alias = ""
    _name_threads(hang, [node for node in unlabelled if node.kind == "thread"])
    for node in unlabelled:
        if node.mark[0] == marks.FORKED:
            _name_left_behind(hang, node)
    # `reached` begins with the roots, but the reader begins with the waiters.
    things = [node for node in unlabelled if node.kind == "lock" or node.is_guess]
    order = {node: number for number, node in enumerate(hang.graph.reach(hang.waiters) if len(things) > 1 else ())}
    _number(sorted(things, key=lambda node: order.get(node, len(order))))


def _name_threads(hang: Hang, threads: list[Node]) -> None:
    selves = (node for node in hang.graph.nodes.values() if node.kind == "process" and node.mark[0] == marks.SELF)
    children = {node.pid: node.name for node in selves if node.name} if threads else {}
    for thread in threads:
        if thread.pid in children and thread.name == "MainThread":
            noun = "" if children[thread.pid].startswith("Process-") else "process "
            thread.alias = f"{noun}{children[thread.pid]} (pid {thread.pid})"
        elif thread.pid != hang.waiters[0].pid:
            thread.alias = f"{label(thread)} (pid {thread.pid})"


def _name_left_behind(hang: Hang, inherited: Node) -> None:
    """All children of the fork have the same node for such a thread, so its pid may be a sibling's."""
    left = [thread for thread in hang.graph.blockers(inherited) if thread.gone]
    for thread in left:
        name = inherited.mark[1] if thread is left[0] else thread.name
        thread.alias = f"the parent's {name}" if name else "another of the parent's threads"
        thread.facts["doing"] = "was left behind by the fork"


def _number(nodes: list[Node]) -> None:
    # Only within a process, since each that shares an object has a node of its own for it.
    namesakes: dict[tuple[int, str], list[Node]] = {}
    for node in nodes:
        namesakes.setdefault((node.pid, label(node)), []).append(node)
    for (_, name), alike in namesakes.items():
        for number, node in enumerate(alike if len(alike) > 1 else [], 1):
            node.alias = f"{name} #{number}"
