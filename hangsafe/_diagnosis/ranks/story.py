"""Which ranks wait in a hang, and which kind of fault they wait behind."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..graph import Graph, Node
from ..hang import Hang
from .matching import Meeting
from .records import Member, Op

_MOST_HOPS = 6  # from a thread to its collective, through a var, an op or streams

_BY_STATE = {
    "dead": "rank-dead",
    "exiting": "rank-missing",
    "exited": "rank-missing",
    "left": "rank-missing",
    "unjoined": "rank-never-joined",
    "unreachable": "host-unreachable",
    "unwatched": "rank-unwatched",
}


@dataclass
class Waiter:
    """A thread that is blocked on a collective. On a GPU, `op` may be an earlier one than it knows of."""

    thread: Node
    op: Op
    node: Node  # the meeting's

    @property
    def meeting(self) -> Meeting:
        return self.node.facts["meeting"]

    @property
    def member(self) -> Member:
        return self.op.group.member


@dataclass
class Story:
    kind: str
    waiters: list[Waiter]
    culprits: list[Node] = field(default_factory=list)  # ranks, unseen ranks, or a meeting
    in_cycle: list[Waiter] = field(default_factory=list)
    uneven: tuple[Member, Op] | None = None  # a rank that has left a loop, and the call that another still makes in it
    raised: Member | None = None  # one that makes its call as it handles an exception

    @property
    def at_fault(self) -> list[Member]:
        """Where ranks disagree, those outside the largest party."""
        if self.uneven:
            return [self.uneven[0]]
        if members := [node.facts["member"] for node in self.culprits if "member" in node.facts]:
            return members
        meeting = self.culprits[0].facts.get("meeting") if self.culprits else None
        parties: dict[object, list[Member]] = {}
        for waiter in self.in_cycle:
            parties.setdefault(waiter.node, []).append(waiter.member)
        if meeting and meeting.state == "mismatch":
            parties = {number: [op.group.member for op in ops] for number, ops in enumerate(meeting.variants)}
        largest, *others = sorted(parties.values(), key=len, reverse=True) or [[]]
        is_majority = others and len(largest) > len(others[0])
        return [member for party in (others if is_majority else [largest, *others]) for member in party]


def story_of(hang: Hang) -> Story | None:
    """None if no collective is part of the hang."""
    facts = hang.roots[0].facts
    if facts.get("story", (None,))[0] is not hang:  # every rule asks
        facts["story"] = (hang, _story(hang))
    return facts["story"][1]


def ranks_at_fault(hang: Hang) -> list[Member]:
    if story := story_of(hang):
        return story.at_fault
    threads = [node for node in [*hang.roots, *hang.waiters] if node.kind == "thread" and "member" in node.facts]
    return list(dict.fromkeys(node.facts["member"] for node in threads))


def _story(hang: Hang) -> Story | None:
    graph = hang.graph
    if not any("meeting" in node.facts for node in graph.nodes.values()):
        return None
    # The judge names only those that have waited long enough, and a rank at fault is often the first to.
    behind = _leading_to(graph, hang.roots)
    threads = [node for node in behind if node.wait]
    waiters = [waiter for thread in threads if (waiter := _waiter(graph, thread, behind))]
    if not waiters:
        return None
    waiters.sort(key=lambda waiter: (waiter.member.rank, waiter.op.call.sequence))
    roots = set(hang.roots)

    raised = [waiter for waiter in waiters if waiter.member.death and not waiter.member.ended]
    if 0 < len(raised) < len(waiters) and hang.verdict != "slow":
        return Story("rank-raised", waiters, [raised[0].node], raised=raised[0].member)
    for state, kind in ("setup", "ranks-inconsistent"), ("mismatch", "collective-mismatch"):
        if found := [root for root in hang.roots if root.kind == "meeting" and root.facts["meeting"].state == state]:
            variants = found[0].facts["meeting"].variants
            uneven = _first([_left_loop(a[0].group.member, a[0], b[0]) for a in variants[:2] for b in variants[:2]])
            return Story("uneven-batches" if uneven else kind, waiters, found[:1], uneven=uneven)

    states = {root: state for root in hang.roots if (state := _state_of(root))}
    for state, kind in _BY_STATE.items():
        if found := [root for root in states if states[root] == state]:
            member = found[0].facts.get("member")
            clean = kind == "rank-missing" and member and not member.death
            uneven = (
                _first([_left_loop(member, None, waiter.op) for waiter in waiters[:8]]) if clean and member else None
            )
            if kind == "rank-missing" and not clean:
                kind = "rank-dead"
            return Story("uneven-batches" if uneven else kind, waiters, found, uneven=uneven)

    ranks = sorted((node for node in behind if node.kind == "rank"), key=lambda node: node.facts["member"].rank)
    if stopped := [node for node in ranks if node.facts["member"].state == "stopped"]:
        return Story("rank-stopped", waiters, stopped)

    blocked = {waiter.thread for waiter in waiters}
    if elsewhere := [node for node in ranks if node not in roots and node.facts["thread"] not in blocked]:
        unjoined = elsewhere[0].facts["member"].state == "unjoined"
        kind = "rank-late" if hang.verdict == "slow" else "rank-never-joined" if unjoined else "rank-stuck"
        return Story(kind, waiters, elsewhere)

    # The cycle may be on the GPUs alone, each of which has a collective queued behind another.
    on_gpus = [waiter for waiter in waiters if waiter.node in roots and graph.blockers(waiter.node)]
    if in_cycle := [waiter for waiter in waiters if waiter.thread in roots] or on_gpus:
        if busy := [node for node in ranks if node in roots and node.facts["thread"] not in blocked]:
            return Story("rank-stuck", waiters, busy, in_cycle)
        if all(waiter.member.state == "joining" for waiter in in_cycle):
            return Story("ranks-inconsistent", waiters, [], in_cycle)
        unlike = list({(waiter.node, waiter.op.site): waiter for waiter in in_cycle}.values())[:2]
        uneven = _first([_left_loop(a.member, a.op, b.op) for a in unlike for b in unlike])
        return Story("uneven-batches" if uneven else "collective-order", waiters, [], in_cycle, uneven)
    if entered := [root for root in hang.roots if root.kind == "meeting"]:
        if "unheard" in waiters[0].thread.facts:
            return Story("nobody-listens", waiters, entered[:1])
        return Story("collective-slow" if hang.verdict == "slow" else "network-stalled", waiters, entered[:1])
    return None


def _state_of(root: Node) -> str:
    if root.kind == "rank" and not root.data.get("targets"):
        return root.facts["member"].state
    return root.facts["state"] if root.kind == "unseen-ranks" else ""


def _leading_to(graph: Graph, ends: list[Node]) -> set[Node]:
    waited_by: dict[int, list[Node]] = {}
    for node in graph.nodes.values():
        for target in node.data.get("targets", ()):
            waited_by.setdefault(target, []).append(node)
    found, stack = set(ends), list(ends)
    while stack:
        new = [node for node in waited_by.get(stack.pop().id, ()) if node not in found]
        found.update(new)
        stack += new
    return found


def _waiter(graph: Graph, thread: Node, behind: set[Node]) -> Waiter | None:
    level = [thread]
    for _ in range(_MOST_HOPS):
        level = [each for node in level for each in graph.blockers(node) if each in behind and each.kind != "thread"]
        for node in level:
            if isinstance(op := node.facts.get("op"), Op) and (shared := graph.blockers(node)):
                stuck = op.group.lanes[op.call.lane].get(shared[0].facts["meeting"].sequence, op)
                return Waiter(thread, stuck, shared[0])
    return None


def _left_loop(member: Member, now: Op | None, expected: Op) -> tuple[Member, Op] | None:
    """Whether `member` used to make the call that is `expected` of it, and has gone on to a later line or ended."""
    side = member.groups.get(expected.group.key)
    if side is None or expected.call.lane or member is expected.group.member or expected.site is None:
        return None
    earlier = [op for op in side.ops() if op.call.sequence < expected.call.sequence]
    before = [op.site for op in earlier]
    if not any((op.site, op.call.kind) == (expected.site, expected.call.kind) for op in earlier):
        return None
    if expected.call.path not in {op.call.path for op in expected.group.ops() if op is not expected}:
        return None  # it has been reached in a new way, and is no further turn of a loop
    if now and (now.site is None or now.site in before):
        return None
    later = now is None or now.call.kind == "barrier" or (now.site and now.site.line > expected.site.line)
    return (member, expected) if later else None


def _first(found: list[tuple[Member, Op] | None]) -> tuple[Member, Op] | None:
    return next(filter(None, found), None)
