"""Finds the process of a rank that has not reached the rendezvous, and so has recorded nothing."""

from __future__ import annotations

from hangsafe._diagnosis.facts import ProcessSample
from hangsafe._diagnosis.ranks.records import Member

from .scene import Scene


def unjoined_ranks(scene: Scene, known: list[Member]) -> list[Member]:
    joining = {member.world: member for member in known if member.state == "joining" and not member.host}
    processes = {each.pid: each for each in scene.look.processes if each.role not in ("stranger", "service")}
    found = []
    for name, waiter in joining.items():
        present = [member for member in known if member.world == name and member.running]
        absent = sorted(set(range(waiter.size)) - {member.rank for member in present})
        taken = {member.pid for member in present}
        others = sorted(
            (each for each in processes.values() if each.pid not in taken),
            key=lambda each: (each.start_ticks, each.pid),
        )
        if waiter.pid in processes:
            ranks = _by_variables(others, processes, waiter) or _by_birth(others, processes[waiter.pid], absent)
            for rank in ranks.keys() & set(absent):
                main = scene.thread_node(ranks[rank])
                found.append(
                    Member(name, waiter.library, rank, waiter.size, "unjoined", pid=main.pid, main=main, threads=[main])
                )
    return found


def _by_variables(others: list[ProcessSample], processes: dict[int, ProcessSample], waiter: Member) -> dict[int, int]:
    """A rank's children inherit its variables, and a shell may stand above it, so take the first like the waiter."""
    above, pid = set(), waiter.pid
    while pid in processes and pid not in above:
        above.add(pid)
        pid = processes[pid].parent
    found: dict[int, int] = {}
    for process in sorted(others, key=lambda each: each.program != processes[waiter.pid].program):
        if (
            process.rank
            and process.rank[1] == waiter.size
            and process.rank[0] != waiter.rank
            and process.pid not in above
        ):
            found.setdefault(process.rank[0], process.pid)
    return found


def _by_birth(others: list[ProcessSample], waiter: ProcessSample, absent: list[int]) -> dict[int, int]:
    """`multiprocessing` passes the rank as an argument, but starts the ranks in order."""
    siblings = [each.pid for each in others if (each.parent, each.program) == (waiter.parent, waiter.program)]
    return dict(zip(absent, siblings, strict=True)) if len(siblings) == len(absent) else {}
