"""One process's ranks, groups and collectives, read back from its nodes. What does not parse is left out."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..graph import Node
from ..sites import Site

FORMAT = "1"
ANY = -1
NCCL = "nccl"  # the library of a world that is one communicator, as the NCCL recorder gives it
MOST_RANKS = 1 << 20
RECORD_KINDS = frozenset({"world", "world-end", "group", "collective"})

# None for a group's collectives, else ("send" or "recv", the other end).
LaneKey = tuple[str, int] | None


class Call(NamedTuple):
    """The words of one collective's record, which ranks that agree have in common."""

    kind: str
    finished: bool
    group: str
    sequence: int
    peer: int | None
    tag: int
    elements: str
    dtype: str
    shape: str
    path: str = ""  # equal for one process's calls that were made from the same stack

    @property
    def lane(self) -> LaneKey:
        return (self.kind, self.peer) if self.kind in ("send", "recv") and self.peer is not None else None

    @property
    def signature(self) -> tuple[str, int | None, str, str]:
        return self.kind, self.peer, self.elements, self.dtype


@dataclass(eq=False, slots=True)
class Op:
    call: Call
    node: Node
    group: Group
    behind: Node | None = None  # the stream that has not got to it yet

    @property
    def site(self) -> Site | None:
        return Site(*site) if (site := self.node.data.get("site")) else None


@dataclass(eq=False, slots=True)
class Group:
    """One member's side of a group."""

    member: Member
    name: str
    key: str
    device: bool
    ranks: Sequence[int] | None  # None if the list was too long to record
    size: int
    thread: int  # the last to enqueue on it
    lanes: dict[LaneKey, dict[int, Op]] = field(default_factory=dict)

    def count(self, lane: LaneKey = None) -> int:
        return max(self.lanes.get(lane, ()), default=0)

    def ops(self, lane: LaneKey = None) -> list[Op]:
        return [op for _, op in sorted(self.lanes.get(lane, {}).items())]


@dataclass(eq=False, slots=True)
class Member:
    """One rank of one world."""

    world: str
    library: str
    rank: int
    size: int
    state: str  # joining, joined, exiting or left as recorded; unjoined, stopped, exited or dead by outside evidence
    complete: bool = True  # no count has been lost
    node: Node | None = None
    pid: int = 0  # 0 on another host
    host: str = ""  # empty for this one
    threads: list[Node] = field(default_factory=list)
    main: Node | None = None
    groups: dict[str, Group] = field(default_factory=dict)
    ending: Node | None = None  # where it left, or the exception that ended it
    ended_for: float = 0.0
    gpu: Node | None = None  # the CUDA recorder's count of its process's finished work
    streams: list[Node] = field(default_factory=list)
    records_nccl: bool = False
    is_own_rank: bool = True  # else it is its process's place in one more NCCL communicator
    first_host: str = ""  # where rank 0 runs, if the rank was told

    @property
    def ended(self) -> bool:
        return self.state in ("exiting", "left", "exited", "dead")

    @property
    def death(self) -> str:
        """How it ended, as a predicate, if that is known to have been badly."""
        if error := self.ending and self.ending.data.get("detail"):
            return f"died of {error}"
        return self.node.facts.get("death", "") if self.node else ""

    @property
    def ended_at(self) -> Site | None:
        recorded = self.ending and self.ending.data.get("site")
        sites = [self.node and self.node.seen_at, Site(*recorded) if recorded else None]
        return next((site for site in sites if site and site.is_users), None)

    @property
    def running(self) -> bool:
        """Its process is still there."""
        return self.state not in ("exited", "dead")


def members_of(nodes: Iterable[Node], pid: int, salt: int = 0) -> list[Member]:
    """From the nodes of one process, whose own pid is `pid`. `salt` has been mixed into their ids."""
    by_kind: dict[str, list[Node]] = {
        "thread": [],
        "cuda": [],
        "queued": [],
        "stream": [],
        **{kind: [] for kind in RECORD_KINDS},
    }
    for node in nodes:
        if (alike := by_kind.get(node.data.get("kind", ""))) is not None:
            alike.append(node)
    threads = by_kind["thread"]
    main = next((node for node in threads if node.data.get("tid") == pid or node.name == "MainThread"), None)

    members: dict[str, Member] = {}
    for node in by_kind["world"]:
        match node.data.get("detail", "").split():
            case [version, number, library, rank, size, state, complete, *more] if version == FORMAT:
                if rank.isdecimal() and size.isdecimal() and 0 < int(size) <= MOST_RANKS:
                    place = (node.name, library, int(rank), int(size))
                    members[number] = Member(*place, state, complete == "1", node, node.pid, "", threads, main)
                    members[number].first_host = "".join(more[:1]).strip("-")
    for node in by_kind["world-end"]:
        if node.name in members:
            members[node.name].ending = node

    groups: dict[str, Group] = {}
    for node in by_kind["group"]:
        try:
            world, number, key, device, runs, thread = node.data.get("detail", "").split()[:6]
            member = members[world]
            group = Group(member, node.name, key, device == "1", *_ranks(runs), int(thread, 16) ^ salt)
        except (KeyError, ValueError):
            continue
        groups[number] = member.groups[key] = group
    for node in by_kind["collective"]:
        call = _call(node.name, node.data.get("detail", ""))
        if call and (owner := groups.get(call.group)):
            op = node.facts["op"] = Op(call, node, owner)
            owner.lanes.setdefault(call.lane, {})[call.sequence] = op
    _note_gpu_work(by_kind, members.values())
    return _own_rank_last(list(members.values()))


def _note_gpu_work(by_kind: dict[str, list[Node]], members: Collection[Member]) -> None:
    records_nccl = any(member.library == NCCL for member in members)
    for member in members:
        member.gpu, member.streams = next(iter(by_kind["cuda"]), None), by_kind["stream"]
        member.records_nccl = records_nccl
    nodes = {node.id: node for node in by_kind["stream"] + by_kind["collective"]} if by_kind["queued"] else {}
    for queued in by_kind["queued"]:
        stream, *collectives = [nodes.get(target) for target in queued.data.get("targets") or [0]]
        for node in filter(None, collectives):
            if isinstance(op := node.facts.get("op"), Op):
                op.behind = stream


def _own_rank_last(members: list[Member]) -> list[Member]:
    """A process is known by its rank in a library's world, or else in its largest NCCL communicator."""
    communicators = sorted((each for each in members if each.library == NCCL), key=lambda each: each.size)
    others = [each for each in members if each.library != NCCL]
    for member in communicators:
        drives_several = sum(each.world == member.world for each in communicators) > 1
        member.is_own_rank = not others and member is communicators[-1] and not drives_several
    return communicators + others


@functools.lru_cache(maxsize=4096)
def _call(kind: str, detail: str) -> Call | None:
    try:
        finished, group, sequence, peer, tag, count, dtype, shape, *path = detail.split()[:9]
        other_end = None if peer == "-" else int(peer)
        return Call(kind, finished == "1", group, int(sequence), other_end, int(tag), count, dtype, shape, *path)
    except ValueError:
        return None


@functools.lru_cache(maxsize=4096)
def _ranks(runs: str) -> tuple[Sequence[int] | None, int]:
    if runs.startswith("?"):
        return None, int(runs[1:])
    ranks: list[int] = []
    for run in runs.split(","):
        first, last, step = map(int, run.split(":"))
        if not 0 <= first <= last < MOST_RANKS:
            raise ValueError(run)
        ranks += range(first, last + 1, step)
    return tuple(ranks), len(ranks)
