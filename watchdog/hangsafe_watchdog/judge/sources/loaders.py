"""Joins a data loader's wait to the sample that its worker, in another process, is loading.

A loader's node for a worker has the detail "ANSWER PID". The worker's node for its sample is named ANSWER for exactly
as long as it has yet to send that answer.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from hangsafe._diagnosis.graph import Graph, Node
from hangsafe_watchdog.evidence.jobs import Job
from hangsafe_watchdog.evidence.journals import Journal, Journals


class LoaderWorkers:
    def __init__(self, job: Job, journals: Journals) -> None:
        self._job, self._journals = job, journals
        self._borrowed: dict[Path, Journal] = {}

    def oldest_wait(self) -> float:
        return 0.0  # the loader's wait is a recorded one

    def add_to(self, graph: Graph) -> None:
        workers = [node for node in graph.nodes.values() if node.kind == "loader-worker"]
        if not self._job.discovered:
            self._add_missing_journals(graph, workers)
        samples = {node.name: node for node in graph.nodes.values() if node.kind == "sample"}
        for sample in samples.values():
            sample.facts["label"] = sample.data.get("detail", "a sample")
            sample.data["target_sites"] = [None] * len(sample.data.get("targets", []))  # where the worker started
        for worker in workers:
            if found := samples.get(worker.data.get("detail", "").partition(" ")[0]):
                # The loader's journal counts any work in its process or its children as the worker's.
                worker.data.update({"targets": [found.id], "target_sites": [None], "provable": True, "activity": 0})
        for node in graph.nodes.values():
            if node.wait and node.wait["kind"] == "loader" and node.data.get("idle"):
                node.wait["site"] = None  # the prefetch thread has no line of the user's

    def _add_missing_journals(self, graph: Graph, workers: list[Node]) -> None:
        """The reporter that an unwatched process starts for itself has only that process's journal."""
        known = {journal.path for journal in self._journals}
        pids = {pid for node in workers if (pid := node.data.get("detail", "").partition(" ")[2]).isdecimal()}
        folders = {path.parent for path in known}
        paths = {path for folder in folders for pid in pids for path in folder.glob(f"{pid}-*.journal")} - known
        for path in self._borrowed.keys() - paths:
            self._borrowed.pop(path).reader.close()
        for path in paths:
            with contextlib.suppress(OSError, ValueError):
                journal = self._borrowed[path] = self._borrowed.get(path) or Journal(path)
                journal.refresh()
                if journal.alive:
                    graph.add(journal.pid, journal.snapshot()["nodes"])
