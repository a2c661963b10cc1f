"""The edges between ranks: thread -> its collective -> the meeting that all ranks share -> a rank -> its thread.

The one solver and judge then do the rest. An edge is `provable` only if the collective surely cannot finish without
its target, and every record that it rests on was read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hangsafe._native import thresholds as limits

from ..graph import Graph, Node
from .communicators import renumber
from .records import ANY, NCCL, Group, Member, Op

if TYPE_CHECKING:
    from hangsafe._native import NodeData

_FROM_ROOT = ("broadcast", "scatter")
_TO_ROOT = ("reduce", "gather")
_ALL_TO_ALL = ("all_reduce", "all_gather", "barrier", "reduce_scatter", "all_to_all", "new_group", "new_communicator")


@dataclass
class Meeting:
    """Why a collective is not finishing: `facts["meeting"]` of a node of that kind."""

    state: str  # missing, mismatch, entered (by all) or setup
    op: Op  # one rank's side of it
    sequence: int
    variants: list[list[Op]] = field(default_factory=list)  # the ranks that have entered, by what they called
    members: list[Member] = field(default_factory=list)  # for setup, all who claim a place


class World:
    """The ranks of one job, as far as they can be seen. `unreachable` gives the ranks last seen on each such host."""

    def __init__(self, graph: Graph, members: Sequence[Member], unreachable: dict[str, set[int]] | None = None) -> None:
        self._graph = graph
        self._name = members[0].world
        self._unreachable = unreachable or {}
        self._claims = [member for member in members if member.running and member.state != "unjoined"]
        # A job may be started again under the same name, and the ranks that ended before are no part of it.
        age = max((self._since(member.node) for member in self._claims if member.node), default=0.0)
        current = [member for member in members if member.running or member.ended_for <= age]
        self.members = {member.rank: member for member in sorted(current, key=lambda member: member.running)}
        self._consistent = (
            len({member.rank for member in self._claims}) == len(self._claims)
            and len({member.size for member in self._claims}) <= 1
        )
        self._nodes: dict[tuple[object, ...], Node] = {}
        self._may_step_in: list[tuple[NodeData, list[Node]]] = []
        self._on_gpus: list[tuple[Node, list[NodeData]]] = []
        self._first_stuck: dict[str, int] = {}
        self._absent: dict[tuple[str, int], tuple[list[int], list[list[Op]]]] = {}

    def link(self, op: Op) -> Meeting:
        """Point a collective that is waited for at what it needs."""
        member = op.group.member
        if not self._consistent:
            node, sure = self._inconsistent(op), False
        elif op.call.lane:
            node, sure = self._pair(op)
        else:
            node, sure = self._collective(op)
        sure = sure and member.complete and member.state != "stopped" and not op.call.finished
        op.node.data.update({"targets": [node.id], "mode": "all", "provable": sure, "activity": 0, "excuse": ""})
        op.node.data["expected_for"] = 0.0
        op.node.seen_at = op.site
        return node.facts["meeting"]

    def is_held_up(self, op: Op) -> bool:
        """Whether a rank is known to keep a collective from finishing."""
        blockers = self._graph.find(op.node.data["targets"]) if self.link(op).state != "entered" else []
        return any(node.gone or any(each.kind == "rank" for each in self._graph.blockers(node)) for node in blockers)

    def complete(self) -> None:
        """Call this once the outside evidence is in."""
        # A rank in one collective is only slow to the next while another thread sleeps.
        for data, threads in self._may_step_in:
            excuses = (thread.excuse or ("sleep" if thread.facts.get("first_try") else "") for thread in threads)
            data["excuse"] = next(filter(None, excuses), "")
        # A rank may have called a collective that its GPU is still on the way to.
        for node, records in self._on_gpus:
            node.data["activity"] = sum(data.get("progress", 0) for data in records) % 2**63

    def _inconsistent(self, op: Op) -> Node:
        if op.group.member.state == "joining":
            return self._meeting(("setup",), Meeting("setup", op, op.call.sequence, members=self._claims), [])
        # They did meet, so these are several jobs under one name, and whose rank is whose cannot be told.
        return self._meeting((op.node.id,), Meeting("missing", op, op.call.sequence), [self._unseen([], op)])

    # Collectives.

    def _collective(self, op: Op) -> tuple[Node, bool]:
        group, call = op.group, op.call
        sequence = min(call.sequence, self._first_stuck_in(group)) if group.device else call.sequence
        missing, variants = self._attendance(group, sequence)
        waited = self._since(op.node) >= limits.COLLECTIVE_GRACE_S
        if len(variants) > 1:
            node = self._meeting((group.key, sequence), Meeting("mismatch", op, sequence, variants), [], gone=True)
            # PyTorch does not say when a GPU's collective is over, so an earlier one may have got through.
            return node, waited and (sequence == call.sequence or group.member.library != "torch")

        call = variants[0][0].call if variants else call
        root = self._side(call.peer, group) if call.peer is not None else None
        from_root = call.kind in _FROM_ROOT and call.peer is not None and (not root or root.count() < sequence)
        key = (group.key, sequence, bool(missing))
        if key not in self._nodes:
            needed = [call.peer] if from_root and call.peer is not None else missing
            blockers = self._blockers(needed, op, variants[0] if variants else [])
            state = "missing" if blockers else "entered"
            blockers = blockers or _streams_behind(variants[0] if variants else [])
            node = self._meeting(key, Meeting(state, op, sequence, variants), blockers)
            if not blockers:
                entered = [each for ops in variants for each in ops]
                self._count_traffic(node, group, [each.group.member for each in entered])
                # NCCL connects, and loads its kernels, in the first call of each kind and size.
                connects_lazily = group.device and (sequence == 1 or group.member.library in ("torch", NCCL))
                if group.name == "start-up" or call.kind.startswith("new_") or connects_lazily:
                    connecting_for = min((self._since(each.node) for each in entered), default=0.0)
                    node.data["expected_for"] = max(node.data["expected_for"], limits.CONNECT_S - connecting_for)
        node = self._nodes[key]
        if not missing:  # but one that has entered may have died since
            return node, waited and not (group.device and group.member.library == "torch")
        # A rooted collective may finish on some ranks before others have entered it, though not on one alone.
        needs_all = call.kind.startswith(_ALL_TO_ALL) or (call.kind in _TO_ROOT and call.peer == group.member.rank)
        return node, needs_all or from_root or (waited and len(missing) == group.size - 1)

    def _ranks_of(self, group: Group) -> Iterable[int]:
        if group.ranks is not None:
            return group.ranks
        return [rank for rank, member in self.members.items() if group.key in member.groups]

    def _attendance(self, group: Group, sequence: int) -> tuple[list[int], list[list[Op]]]:
        """The ranks that are not known to have entered a collective, and the calls of those that have."""
        if (group.key, sequence) not in self._absent:
            missing: list[int] = []
            variants: dict[object, list[Op]] = {}
            for rank in self._ranks_of(group):
                side = self._side(rank, group)
                if side and (op := side.lanes.get(None, {}).get(sequence)):
                    variants.setdefault(op.call.signature, []).append(op)
                elif not side or side.count() < sequence:
                    missing.append(rank)
            self._absent[group.key, sequence] = (missing, _merged(variants))
        return self._absent[group.key, sequence]

    def _first_stuck_in(self, group: Group) -> int:
        """A GPU runs a group's collectives in order, so a wait for one is a wait for the first that cannot finish."""
        if group.key not in self._first_stuck:
            sides = [side for rank in self._ranks_of(group) if (side := self._side(rank, group))]
            seen = [self._side(rank, group) for rank in self._ranks_of(group) if rank in self.members]
            entered = min((side.count() if side else 0 for side in seen), default=0)
            pending = {op.call.sequence for side in sides for op in side.ops() if not op.call.finished}
            differing = (n for n in sorted(pending) if n <= entered and len(self._attendance(group, n)[1]) > 1)
            self._first_stuck[group.key] = next(differing, entered + 1)
        return self._first_stuck[group.key]

    def _side(self, rank: int, group: Group) -> Group | None:
        member = self.members.get(rank)
        return member.groups.get(group.key) if member else None

    def _blockers(self, missing: list[int], op: Op, entered: list[Op]) -> list[Node]:
        halted = [each.group.member for each in entered if _is_halted_in(each)]
        seen = [self._rank(member, op) for member in [*halted, *filter(None, map(self.members.get, missing))]]
        if seen or (not missing and op.group.size == sum(1 for _ in self._ranks_of(op.group))):
            return seen
        return [self._unseen(missing, op)]

    # Send and recv.

    def _pair(self, op: Op) -> tuple[Node, bool]:
        group, call, rank = op.group, op.call, op.group.member.rank
        meeting = Meeting("missing", op, call.sequence, [[op]])
        waited = self._since(op.node) >= limits.COLLECTIVE_GRACE_S
        if call.peer == ANY or call.peer is None:
            others = [other for other in self._ranks_of(group) if other != rank]
            sides = [side for other in others if (side := self._side(other, group))]
            sent = sum(side.count(("send", rank)) for side in sides) + group.count(("send", rank))
            asked = [lane for lane in group.lanes if lane and lane[0] == "recv"]
            received = sum(
                group.count(lane) - sum(not each.call.finished for each in group.ops(lane)) for lane in asked
            )
            blockers = [self._rank(self.members[other], op) for other in others if other in self.members]
            if unseen := [other for other in others if other not in self.members]:
                blockers.append(self._unseen(unseen, op))
            node = self._meeting((op.node.id,), meeting, blockers)
            node.data["mode"] = "any"
            return node, waited and sent <= received and group.ranks is not None

        peer = self.members.get(call.peer)
        if peer is None:
            return self._meeting((op.node.id,), meeting, [self._unseen([call.peer], op)]), False
        side = peer.groups.get(group.key)
        lanes = [("send", rank)] if call.kind == "recv" else [("recv", rank), ("recv", ANY)]
        theirs = [each for lane in lanes for each in side.ops(lane)] if side else []
        posted = sum(side.count(lane) for lane in lanes) if side else 0
        matching = [each for each in theirs if ANY in (call.tag, each.call.tag) or call.tag == each.call.tag]
        under_way = [each for each in matching if not each.call.finished]
        if under_way and posted >= call.sequence and not _is_halted_in(under_way[0]):
            ends = sorted([op, under_way[0]], key=lambda each: each.node.id)
            node = self._meeting(
                tuple(each.node.id for each in ends),
                Meeting("entered", op, call.sequence, [ends]),
                _streams_behind(ends),
            )
            self._count_traffic(node, group, [group.member, peer])
            return node, False

        own = group.ops(call.lane)
        finished = group.count(call.lane) - sum(not each.call.finished for each in own)
        behind = posted < call.sequence and all(each.call.tag == call.tag for each in own)
        other_tags = not matching and posted <= finished + len(theirs)
        used_up = not under_way and not group.device and _all_taken(op, peer, theirs, matching, posted)
        sure = waited and (behind or other_tags or used_up)
        return self._meeting((op.node.id,), meeting, [self._rank(peer, op)]), sure

    # Nodes.

    def _meeting(self, key: tuple[object, ...], meeting: Meeting, blockers: list[Node], gone: bool = False) -> Node:
        if key in self._nodes:
            return self._nodes[key]
        data: NodeData = {"targets": [node.id for node in blockers], "mode": "gone" if gone else "all"}
        data["provable"] = all(ops[0].group.member.complete for ops in meeting.variants) if gone else bool(blockers)
        return self._add(key, "meeting", meeting.op.group.member.pid, data, meeting=meeting)

    def _count_traffic(self, node: Node, group: Group, members: list[Member]) -> None:
        """gloo's threads do the moving. NCCL's spin whether or not anything moves."""
        records = [member.node.data for member in members if member.node]
        node.data["expected_for"] = max((data.get("expected_for", 0.0) for data in records), default=0.0)
        if group.device:
            # Where NCCL is recorded, a collective that its GPU has not got to leads to its stream.
            gpus = [member.gpu.data for member in members if member.gpu and not member.records_nccl]
            self._on_gpus.append((node, records + gpus))
        else:
            node.data["activity"] = sum(data.get("activity", 0) for data in records) % 2**63

    def _rank(self, member: Member, op: Op) -> Node:
        thread = None if member.ended else self._issuer(member, op)
        key = ("rank", member.rank, thread and thread.id)
        if key in self._nodes:
            return self._nodes[key]
        data: NodeData = {"name": str(member.rank), "provable": False}
        if member.ended:
            data.update({"mode": "gone", "provable": member.ended_for >= limits.COLLECTIVE_GRACE_S and member.complete})
        elif thread and member.state == "stopped":
            data["targets"] = [thread.id]
        elif thread:
            self._lead_to(data, member, thread)
        return self._add(key, "rank", member.pid, data, member=member, thread=thread or member.main)

    def _issuer(self, member: Member, op: Op) -> Node | None:
        side = member.groups.get(op.group.key)
        thread = self._graph.nodes.get(side.thread) if side else None
        return thread if thread and not thread.gone and not _is_spare(thread) else member.main

    def _lead_to(self, data: NodeData, member: Member, thread: Node) -> None:
        """Any thread could enqueue the collective, but only the usual one is judged, or a heartbeat would hide it."""
        others = [other for other in member.threads if other is not thread and not _is_spare(other)]
        blocked = [other for other in others if other.wait and other.data.get("provable", True)]
        free = [other for other in others if other not in blocked]
        data.update({"targets": [thread.id], "provable": member.complete and member.state != "unjoined" and not free})
        if not thread.wait:
            return
        data.update({"targets": [node.id for node in [thread, *blocked]], "mode": "any"})
        if free and member.node and thread.wait["kind"] == "collective":
            data["activity"] = member.node.data.get("activity", 0)
            self._may_step_in.append((data, free))

    def _unseen(self, ranks: list[int], op: Op) -> Node:
        hosts = [host for host, known in self._unreachable.items() if known.intersection(ranks)]
        hosts = hosts or list(self._unreachable)
        state = "unreachable" if hosts else "unjoined" if op.group.member.state == "joining" else "unwatched"
        key = ("unseen", len(ranks), *ranks[:1])
        # A rank that nobody was asked to watch may be hard at work.
        data: NodeData = {"provable": False, "excuse": "work" if state == "unwatched" else ""}
        pid = op.group.member.pid
        return self._nodes.get(key) or self._add(key, "unseen-ranks", pid, data, state=state, ranks=ranks, hosts=hosts)

    def _add(self, key: tuple[object, ...], kind: str, pid: int, data: NodeData, **facts: Any) -> Node:
        data.update({"id": hash((self._name, key)) % 2**63, "kind": kind})
        node = self._nodes[key] = self._graph.nodes[data["id"]] = Node(data, pid, facts=facts)
        return node

    def _since(self, node: Node) -> float:
        return (self._graph.now_ns - node.data.get("since_ns", 0)) / 1e9


def _merged(variants: dict[object, list[Op]]) -> list[list[Op]]:
    """Commonest first. A call that gave no size agrees with any of its kind."""
    alike = sorted(variants.values(), key=len, reverse=True)
    sized = Counter(ops[0].call.signature[:2] for ops in alike if ops[0].call.elements != "-")
    for ops in [ops for ops in alike if ops[0].call.elements == "-" and sized[ops[0].call.signature[:2]]]:
        alike.remove(ops)
        next(each for each in alike if each[0].call.signature[:2] == ops[0].call.signature[:2]).extend(ops)
    return alike


def _all_taken(op: Op, peer: Member, theirs: list[Op], matching: list[Op], posted: int) -> bool:
    """Whether earlier calls on this side have taken each of the peer's `posted` calls that could match `op`."""
    call, own = op.call, op.group.ops(op.call.lane)
    # A call that is no longer on record may have had any tag: the peer's counts as a match, and this side's does not.
    earlier = [each.call for each in own if each.call.finished and each.call.sequence < call.sequence]
    if len(matching) + posted - len(theirs) <= sum(call.tag in (ANY, each.tag) for each in earlier):
        return True
    # Whatever the tags were, each finished call took one, and a call that still keeps a thread blocked was not taken.
    finished = op.group.count(call.lane) - sum(not each.call.finished for each in own)
    untaken = sum(not each.call.finished and _blocks_a_thread(each) for each in theirs)
    return peer.state == "joined" and posted == finished + untaken


def _blocks_a_thread(op: Op) -> bool:
    """By itself, since one of several that are waited for together may be over without being marked so."""
    waits = (thread.wait for thread in op.group.member.threads if thread.data.get("targets") == [op.node.id])
    return any(wait and wait["seconds"] >= limits.COLLECTIVE_GRACE_S for wait in waits)


def _streams_behind(entered: list[Op]) -> list[Node]:
    return list(dict.fromkeys(op.behind for op in entered if op.behind))


def _is_halted_in(op: Op) -> bool:
    return op.group.member.state in ("stopped", "dead") and not op.call.finished


def _is_spare(thread: Node) -> bool:
    """A library's helper, or a worker with nothing to do: neither will enqueue a collective of its own accord."""
    wait = thread.wait
    if wait is None:
        return thread.gone or thread.data.get("state") == "unnamed"
    if not thread.data.get("idle") or "has_work" in thread.facts:
        return False
    if wait["deadline_ns"] is None or wait["kind"] == "collective":  # only hs.dist's own helpers idle in that kind
        return True
    return bool(thread.site and "-packages/" in thread.site.file)


def link_ranks(
    graph: Graph, members: Iterable[Member], unreachable: dict[str, dict[str, set[int]]] | None = None
) -> dict[str, World]:
    """Adds the edges for every collective that something waits for. `unreachable` is by world, then by host."""
    by_world: dict[str, list[Member]] = {}
    for member in members:
        by_world.setdefault(member.world, []).append(member)
        if member.is_own_rank:
            _name_threads(member)
    renumber(by_world.values())
    worlds = {name: World(graph, each, (unreachable or {}).get(name)) for name, each in by_world.items()}
    nodes = graph.nodes
    waited_for = {
        target for node in nodes.values() if "op" not in node.facts for target in node.data.get("targets", ())
    }
    for target in sorted(waited_for):
        op = nodes[target].facts.get("op") if target in nodes else None
        if isinstance(op, Op) and op.group.member.world in worlds:
            worlds[op.group.member.world].link(op)
    return worlds


def _name_threads(member: Member) -> None:
    for thread in member.threads if member.size > 1 else ():
        thread.facts["member"] = member
        own_name = "" if thread is member.main else f"{thread.name} of "
        thread.facts["label"] = f"{own_name}rank {member.rank}"
    for stream in member.streams if member.size > 1 and member.gpu else ():
        stream.facts["label"] = f'stream "{stream.name}" of rank {member.rank}'
