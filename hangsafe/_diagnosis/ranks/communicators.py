"""NCCL numbers the ranks of each communicator from 0. Reports speak of the job's ranks."""

from __future__ import annotations

from collections.abc import Collection

from .records import NCCL, Group, Member


def renumber(worlds: Collection[list[Member]]) -> None:
    """Gives a communicator's members the ranks that their processes are known by, if all of them can be seen."""
    # The members of one process share its list of threads.
    own = {id(member.threads): member for members in worlds for member in members if member.is_own_rank}
    for members in worlds:
        if members[0].library != NCCL:
            continue
        known = {member.rank: own[id(member.threads)] for member in members if id(member.threads) in own}
        ranks = {place: member.rank for place, member in known.items()}
        is_whole = len(set(ranks.values())) == members[0].size == len(members)
        is_everyone = all(member.size == members[0].size for member in known.values())
        for member in members:
            member.rank = ranks[member.rank] if is_whole else member.rank
            for group in member.groups.values():
                group.name = group.name or ("world" if is_everyone else f"NCCL {group.key[:6]}")
                if is_whole:
                    _renumber_peers(group, ranks)


def _renumber_peers(group: Group, ranks: dict[int, int]) -> None:
    ops = [op for lane in group.lanes.values() for op in lane.values()]
    group.ranks, group.lanes = sorted(ranks.values()), {}
    for op in ops:
        if op.call.peer in ranks:
            op.call = op.call._replace(peer=ranks[op.call.peer])
        group.lanes.setdefault(op.call.lane, {})[op.call.sequence] = op
