"""The way from the waiters to the root blockers, as the lines of a tree."""

from __future__ import annotations

from itertools import groupby

from .blame import at_fault
from .graph import Node
from .hang import Hang
from .naming import tell_apart
from .report import Link, Party
from .vocabulary import WAITS, awaited, doing, label, listed, relation

MAX_ROOTS = 32
MAX_WAITERS = 32
MAX_LINKS = 200


def chain_for(hang: Hang) -> list[Link]:
    tell_apart(hang)
    tree = _Tree(hang)
    for waiter in hang.waiters[:MAX_WAITERS]:
        tree.grow(waiter)
    links = shortened(_without_repeats(tree.links), MAX_LINKS)
    for link in links:
        link.site = link.site and link.site.quoted()
    return links


def shortened(links: list[Link], limit: int) -> list[Link]:
    """Leaves out the middle of the way to the first culprit, and then whatever follows it that does not fit."""
    first_culprit = next((number for number, link in enumerate(links) if link.at_fault and number >= 2), 0)
    skipped = min(len(links) - limit + 1, first_culprit - 3)
    if skipped > 1:
        links = [*links[:2], _gap(links[2 : 2 + skipped]), *links[2 + skipped :]]
    if len(links) > limit:
        links = [*links[: limit - 1], _gap(links[limit - 1 :])]
    return links


def _without_repeats(links: list[Link]) -> list[Link]:
    """A loop that pushes one op after another gives the same line many times."""
    kept = []
    for _, run in groupby(links, key=lambda link: (link.text, link.site)):
        first, *repeats = run
        kept += [first, _gap(repeats)] if len(repeats) > 1 else [first, *repeats]
    return kept


def _gap(links: list[Link]) -> Link:
    return Link(depth=links[0].depth, text="…", omitted=sum(link.omitted or 1 for link in links))


class _Tree:
    def __init__(self, hang: Hang) -> None:
        self.links: list[Link] = []
        self._hang = hang
        self._culprits = set(at_fault(hang))
        self._told: set[Node] = set()
        self._ids = {node: number for number, node in enumerate(hang.reached)}
        self._several_processes = len({node.pid for node in hang.reached if not node.gone}) > 1
        self._held: dict[Node, list[Node]] = {}
        for lock in (node for node in hang.reached if node.kind == "lock"):
            for holder in hang.graph.blockers(lock):
                self._held.setdefault(holder, []).append(lock)
        self._next = _next_steps(hang)

    def grow(self, waiter: Node) -> None:
        stack = [(waiter, 0)]
        while stack:
            node, depth = stack.pop()
            if node in self._told:
                continue
            self._told.add(node)
            if meant := self._stood_for(node):
                stack.append((meant, depth))
            else:
                stack += [(following, depth + 1) for following in reversed(self._tell(node, depth))]

    def _stood_for(self, node: Node) -> Node | None:
        onward = self._next.get(node, [])
        return onward[0] if len(onward) == 1 and relation(node, onward[0]).same else None

    def _tell(self, node: Node, depth: int) -> list[Node]:
        """Adds the node's line, and returns the nodes that the lines below it go on from."""
        graph, targets, subject = self._hang.graph, self._next.get(node, []), self._name(node)
        if not targets:
            if node in self._culprits or node.wait:
                self._add(depth, f"{subject} {doing(graph, node, self._hang.verdict)}", [node], node)
            return []
        if depth == 0 and (held := [label(lock) for lock in self._held.get(node, []) if lock not in targets]):
            subject += f" holds {listed(held)} and"
        words = relation(node, targets[0])
        subject += f" is {words.phrase}" if words.clause else f" {words.phrase}"
        if node.wait and node.wait["kind"] in WAITS:
            # A stand-in has no line, so this one has to carry the edge that may close a cycle.
            meant = self._stood_for(targets[0]) if len(targets) == 1 else None
            self._add(depth, f"{subject} {awaited(graph, node)}", [node, meant] if meant else [node], node)
            return self._unlike(targets)
        if len(targets) > 1:
            self._add(depth, f"{subject} {listed([self._name(target) for target in targets], 2)}", [node], node)
            return self._unlike(targets)

        parties = [node, targets[0]]
        text = f"{subject} {self._name(targets[0])}"
        onward = self._next.get(targets[0], [])
        if len(onward) == 1 and ((words := relation(targets[0], onward[0])).clause or words.same):
            if onward[0] is node and words.phrase == "held by":
                text += ", which it already holds"
            elif not words.same:
                text += f", {words.phrase} {self._name(onward[0])}"
            parties.append(onward[0])
        # A var has no line of its own, so show its op's.
        self._add(depth, text, parties, targets[0] if targets[0].kind == "op" and not node.site else node)
        return parties[-1:]

    def _unlike(self, nodes: list[Node]) -> list[Node]:
        """Of those at one line, such as a pool's workers, one stands for all: if it can, one already told."""
        first_at: dict[object, Node] = {}
        for node in sorted(nodes, key=lambda node: node not in self._told):
            if first_at.setdefault((node.kind, node.site) if node.site else node, node) is not node:
                self._told.add(node)
        return list(first_at.values())

    def _add(self, depth: int, text: str, parties: list[Node], quoted: Node) -> None:
        site = quoted.site or quoted.taken_at(parties[-1])
        described = [Party(self._ids[node], node.kind, node.name, node.pid) for node in parties]
        onward = (self._stood_for(node) or node for node in self._next.get(parties[-1], []))
        leads_to = [self._ids[node] for node in onward if node in self._told and node in self._ids]
        self.links.append(Link(depth, text, site, described, quoted in self._culprits, leads_to=leads_to))

    def _name(self, node: Node) -> str:
        needs_pid = self._several_processes and node.kind == "thread" and not node.alias
        return f"{label(node)} (pid {node.pid})" if needs_pid else label(node)


def _next_steps(hang: Hang) -> dict[Node, list[Node]]:
    """The edges worth showing: a shortest way to each root, every edge of a cycle, and each waiter's first step."""
    roots = set(hang.roots)
    steps = {root: [node for node in hang.graph.blockers(root) if node in roots] for root in hang.roots}
    for node in hang.roots[:MAX_ROOTS]:
        while (via := hang.reached[node]) and node not in steps.setdefault(via, []):
            steps[via].append(node)
            node = via
    for waiter in hang.waiters:
        steps.setdefault(waiter, hang.graph.blockers(waiter)[:1])
    return steps
