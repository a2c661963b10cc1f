"""The waits that no journal records, as /proc and py-spy show them."""

from __future__ import annotations

import time

from hangsafe._diagnosis.graph import Graph
from hangsafe._diagnosis.hang import Hang
from hangsafe_watchdog.evidence.jobs import Job
from hangsafe_watchdog.evidence.journals import Journals
from hangsafe_watchdog.evidence.outside.edges import Edges, Memory
from hangsafe_watchdog.evidence.outside.kernels import running_kernels
from hangsafe_watchdog.evidence.outside.processes import Observed
from hangsafe_watchdog.evidence.outside.spins import Spin
from hangsafe_watchdog.evidence.outside.threads import Thread
from hangsafe_watchdog.evidence.outside.tree import Tree

_SHORTEST_INTERVAL_S = 0.15
_MAX_DUMPED_GPUS = 2


class ObservedWaits:
    """Reads only the leads' counters until one of them has been quiet for a quarter of `stall_after`."""

    def __init__(self, job: Job, journals: Journals) -> None:
        self._job, self._journals = job, journals
        self._stall_after = job.stall_after
        self._begin()

    def _begin(self) -> None:
        self._tree = Tree(self._job.process, self._stall_after, self._job.may_inspect)
        self._memory = Memory()
        self._spins: dict[Thread, Spin] = {}
        self._leads_at = self._all_at = 0.0
        self._steps = 0
        self._waits: set[tuple[int, int]] = set()

    def oldest_wait(self) -> float:
        if self._job.process != self._tree.root:  # it was restarted
            self._begin()
        if self._job.discovered:
            return 0.0
        now = time.monotonic()
        if now - self._leads_at >= max(self._stall_after / 10, _SHORTEST_INTERVAL_S):
            self._leads_at = now
            self._tree.sample_leads(now)
            self._count_steps(now)
            if now - self._all_at > self._stall_after / 5:
                self._check_spins(self._tree.leads(), now)
        ages = [now - (thread.spinning_since or thread.quiet_since) for _, thread in self._tree.leads()]
        oldest = max(ages, default=0.0)
        return oldest if oldest >= self._stall_after / 4 else 0.0

    def add_to(self, graph: Graph) -> None:
        now = time.monotonic()
        if now - self._all_at >= max(self._stall_after / 15, _SHORTEST_INTERVAL_S):
            self._all_at = now
            self._tree.sample_all(now, [each.process.pid for each in self._journals if each.process and each.alive])
            self._memory.ends.clear()
            recorded = {(node.pid, node.data.get("tid")) for node in graph.nodes.values() if node.wait}
            threads = [(each, thread) for each in self._tree.members.values() for thread in each.threads.values()]
            self._check_spins([pair for pair in threads if (pair[0].pid, pair[1].own_id) not in recorded], now)
        self._vouch(graph, now)
        Edges(graph, self._tree, self._memory, now).add()

    def before_kill(self, hang: Hang) -> list[str]:
        pids = dict.fromkeys(node.pid for node in hang.roots if node.kind == "gpu")
        found = [self._tree.observed(pid) for pid in list(pids)[:_MAX_DUMPED_GPUS]]
        return [running_kernels(each.process) for each in found if each]

    def _vouch(self, graph: Graph, now: float) -> None:
        """The judge takes the job's word for up to half of a stall, so its stack dump comes that much sooner."""
        waiters = (node for node in graph.nodes.values() if not node.data.get("idle"))
        quiet = {(node.id, node.wait["since_ns"]): node.wait["quiet_for"] for node in waiters if node.wait}
        new, self._waits = quiet.keys() - self._waits, set(quiet)
        if head_start := min(max((quiet[key] for key in new), default=0.0), self._stall_after / 2):
            for process in self._tree.members.values():
                for thread in process.threads.values():
                    thread.vouched_quiet_since = min(thread.vouched_quiet_since, now - head_start)

    def _count_steps(self, now: float) -> None:
        steps = sum(each.status["steps"] + each.status["finished_ops"] for each in self._journals)
        if steps != self._steps and len(leads := self._tree.leads()) == 1:
            leads[0][1].moved(now)
        self._steps = steps

    def _check_spins(self, threads: list[tuple[Observed, Thread]], now: float) -> None:
        for process, thread in threads:
            if thread.busy or thread.call.kind == "gpu":
                if thread not in self._spins:
                    self._spins[thread] = Spin(process, thread, now)
                self._spins[thread].check(now)
            elif thread.call.kind != "running":
                self._spins.pop(thread, None)
                thread.spinning_since = 0.0
        patience = max(self._stall_after, 5)
        self._spins = {thread: spin for thread, spin in self._spins.items() if now - thread.sampled_at < patience}
