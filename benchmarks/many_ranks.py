"""Merges, solves and reports a hang among thousands of simulated ranks.

python benchmarks/many_ranks.py [--ranks 4096]
"""

from __future__ import annotations

import argparse
import gc
import itertools
import time
from typing import Any

from hangsafe import _native
from hangsafe._diagnosis.describe import describe
from hangsafe._diagnosis.facts import Seen
from hangsafe._diagnosis.graph import Graph
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.ranks.matching import link_ranks
from hangsafe._diagnosis.report import Job, Report
from hangsafe._diagnosis.text import brief

NOW_NS = 1000 * 10**9
BEGAN_NS = NOW_NS - 5 * 10**9
STALL_AFTER_S = 3

_ids = itertools.count(1)


class Rank:
    """The nodes that one rank's journal would hold."""

    def __init__(self, rank: int, size: int, state: str = "joined", library: str = "torch") -> None:
        self.pid, self.size, self.state = 1000 + rank, size, ""
        self.nodes: list[Any] = []
        self.thread = self.add("thread", "MainThread", "", tid=self.pid, provable=True, wait=None)
        self.add("world", "job.1", f"1 1 {library} {rank} {size} {state} 1", since_ns=0)
        self._groups: dict[str, int] = {}
        self._counts: dict[object, int] = {}

    def add(self, kind: str, name: str, detail: str, line: int = 0, **more: Any) -> Any:
        site = ("/job/train.py", line, "train") if line else None
        node = {"id": next(_ids), "kind": kind, "name": name, "detail": detail, "site": site, "targets": []}
        self.nodes.append({**node, "provable": False, "since_ns": BEGAN_NS, "version": 2, **more})
        return self.nodes[-1]

    def call(
        self, kind: str, line: int, count: int = 8, *, group: str = "world", done: bool = False, **how: Any
    ) -> Any:
        if group not in self._groups:
            self._groups[group] = len(self._groups) + 2
            members = f"{int(how.get('device', False))} 0:{self.size - 1}:1"
            self.add("group", group, f"1 {self._groups[group]} {group} {members} {self.thread['id']:x}")
        lane = (group, kind, how["peer"]) if kind in ("send", "recv") else group
        self._counts[lane] = self._counts.get(lane, 0) + 1
        place = f"{self._groups[group]} {self._counts[lane]} {how.get('peer', '-')} {how.get('tag', 0)}"
        data = "- - -" if kind == "barrier" else f"{count} {how.get('dtype', 'float32')} [{count}]"
        return self.add("collective", kind, f"{int(done)} {place} {data}", line)

    def wait(self, target: Any, thread: Any = None) -> None:
        wait = {"serial": 1, "kind": target["kind"], "name": "", "site": target["site"], "since_ns": BEGAN_NS}
        wait |= {"seconds": 5.0, "quiet_for": 5.0, "deadline_ns": None, "raisable": False}
        (thread or self.thread).update(wait=wait, targets=[target["id"]])


def merge(ranks: list[Rank], unreachable: dict[str, set[int]] | None = None) -> Graph:
    graph, members = Graph(NOW_NS), []
    for rank in ranks:
        graph.add(rank.pid, rank.nodes)
        seen = Seen(rank.pid, graph.find(node["id"] for node in rank.nodes), rank.state, BEGAN_NS)
        members += seen.members(NOW_NS)
    worlds = link_ranks(graph, members, {"job.1": unreachable or {}})
    for world in worlds.values():
        world.complete()
    return graph


def judge(graph: Graph) -> Report | None:
    """Shows the judge the same graph until it gives a verdict."""
    judge, data = _native.Judge(STALL_AFTER_S), graph.data()
    for now in range(0, 2 * STALL_AFTER_S, 2):
        if findings := judge.observe(data, now):
            return describe(Hang.found(findings[0], graph), Job("train.py", 1000))
    return None


def hung_job(size: int, fault: str) -> list[Rank]:
    ranks = [Rank(number, size) for number in range(size)]
    for number, rank in enumerate(ranks):
        for _ in range(3):
            rank.call("all_reduce", 20, done=True)
        if number != size // 3:
            rank.wait(rank.call("all_reduce", 20))
        elif fault == "stuck":
            rank.wait(rank.add("queue", "batches", "", 17))
        elif fault == "mismatch":
            rank.wait(rank.call("all_reduce", 20, count=6))
        else:
            rank.wait(rank.call("barrier", 25, group="epoch"))
    return ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4096)
    size = parser.parse_args().ranks
    for fault in ("stuck", "mismatch", "uneven"):
        ranks = hung_job(size, fault)
        gc.collect()  # the previous fault's graph
        times = [time.process_time()]
        graph = merge(ranks)
        times.append(time.process_time())
        _native.solve(graph.data())
        times.append(time.process_time())
        report = judge(graph)
        assert report
        text = brief(report)
        times.append(time.process_time())
        merged, solved, told = (later - earlier for earlier, later in itertools.pairwise(times))
        print(
            f"{text}\n\n{fault}, {size} ranks, {len(graph.nodes)} nodes, {len(text.splitlines())} lines. CPU seconds:"
        )
        print(f"merge {merged:.2f}, solve {solved:.2f}, verdict and report {told:.2f}\n")


if __name__ == "__main__":
    main()
