"""The waits that the job's processes record in their journals."""

from __future__ import annotations

from hangsafe._diagnosis.graph import Graph
from hangsafe_watchdog.evidence.jobs import Job
from hangsafe_watchdog.evidence.journals import Journals
from hangsafe_watchdog.evidence.outside.pickled_code import locate_all


class RecordedWaits:
    def __init__(self, job: Job, journals: Journals) -> None:
        self._journals = journals

    def oldest_wait(self) -> float:
        return max((journal.oldest_wait for journal in self._journals), default=0.0)

    def add_to(self, graph: Graph) -> None:
        for journal in self._journals:
            try:
                snapshot = journal.snapshot()
            except (OSError, ValueError) as error:
                self._journals.drop(journal.path, error)
                continue
            nodes = snapshot["nodes"]
            if not snapshot["alive"]:
                nodes = [node for node in nodes if node.get("kind") == "thread"]
                for node in nodes:
                    node.update({"mode": "gone", "targets": [], "wait": None})
            if snapshot["overflowed"]:
                graph.notes.append(f"the journal of pid {snapshot['pid']} is full, so some of its waits are missing.")
            locate_all(snapshot["pid"], nodes)
            graph.add(snapshot["pid"], nodes)
