"""Finds the process of a rank that has not reached the rendezvous, and so has recorded nothing."""

from __future__ import annotations

import os
import time

from hangsafe._base import launchers
from hangsafe._diagnosis.graph import Graph
from hangsafe._diagnosis.ranks.records import Member

from .. import procfs
from ..jobs import Job
from ..outside.nodes import thread_node
from ..procfs import Process

_HELPERS = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")
_WORKING_SHARE = 0.1
_SAMPLE_S = 0.5


class Unjoined:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.activity = 0  # counts real work in processes that might yet start a rank
        self._ticks: dict[Process, int] = {}
        self._sampled_at = 0.0

    def members(self, graph: Graph, known: list[Member]) -> list[Member]:
        joining = {member.world: member for member in known if member.state == "joining" and not member.host}
        if not joining:
            return []
        processes = {process.pid: process for process in self._job.processes()}
        found = []
        for name, waiter in joining.items():
            present = [member for member in known if member.world == name and member.running]
            absent = sorted(set(range(waiter.size)) - {member.rank for member in present})
            taken = {member.pid for member in present}
            others = [process for process in processes.values() if process.pid not in taken]
            self._sample(others)
            ranks = _by_variables(others, processes, waiter) or _by_birth(others, processes.get(waiter.pid), absent)
            for rank in ranks.keys() & set(absent):
                pid = ranks[rank].pid
                main = thread_node(graph, pid, pid)
                found.append(Member(name, waiter.library, rank, waiter.size, "unjoined", pid=pid, main=main))
                found[-1].threads = [main]
        return found

    def _sample(self, processes: list[Process]) -> None:
        now = time.monotonic()
        if now - self._sampled_at < _SAMPLE_S:
            return
        ticks = {process: _cpu_ticks(process) for process in processes}
        enough = (now - self._sampled_at) * _WORKING_SHARE * os.sysconf("SC_CLK_TCK")
        self.activity += any(used - self._ticks.get(process, 0) >= enough for process, used in ticks.items())
        self._ticks, self._sampled_at = ticks, now


def _by_variables(others: list[Process], processes: dict[int, Process], waiter: Member) -> dict[int, Process]:
    """A rank's children inherit its variables, and a shell may stand above it, so take the first like the waiter."""
    program = procfs.link(waiter.pid, "exe")
    above, pid = set(), waiter.pid
    while pid in processes and pid not in above:
        above.add(pid)
        pid = processes[pid].parent
    found: dict[int, Process] = {}
    for process in sorted(
        others, key=lambda each: (procfs.link(each.pid, "exe") != program, each.start_ticks, each.pid)
    ):
        place = launchers.rank_and_size(process.variables())
        if place and place[1] == waiter.size and place[0] != waiter.rank and process.pid not in above:
            found.setdefault(place[0], process)
    return found


def _by_birth(others: list[Process], waiter: Process | None, absent: list[int]) -> dict[int, Process]:
    """`multiprocessing` passes the rank as an argument, but starts the ranks in order."""
    siblings = [
        process
        for process in sorted(others, key=lambda each: (each.start_ticks, each.pid))
        if waiter
        and process.parent == waiter.parent
        and procfs.link(process.pid, "exe") == procfs.link(waiter.pid, "exe")
        and (process.command() == waiter.command() or not any(name in " ".join(process.command()) for name in _HELPERS))
    ]
    return dict(zip(absent, siblings, strict=True)) if len(siblings) == len(absent) else {}


def _cpu_ticks(process: Process) -> int:
    return sum(map(int, procfs.read(process.pid, "stat").rpartition(")")[2].split()[11:15]))
