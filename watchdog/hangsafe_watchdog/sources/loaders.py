"""Joins a data loader's wait to the sample that its worker, in another process, is loading."""

from __future__ import annotations

from hangsafe.diagnosis.graph import Graph

from ..jobs import Job
from ..journals import Journals


class LoaderWorkers:
    def __init__(self, job: Job, journals: Journals) -> None:
        pass

    def oldest_wait(self) -> float:
        return 0.0  # the loader's wait is a recorded one

    def add_to(self, graph: Graph) -> None:
        # Both ends name the same answer of the same worker only while the worker has yet to send it.
        samples = {node.name: node for node in graph.nodes.values() if node.kind == "sample"}
        for sample in samples.values():
            sample.facts["label"] = sample.data.get("detail", "a sample")
            sample.data["target_sites"] = [None] * len(sample.data.get("targets", []))  # where the worker started
        for node in graph.nodes.values():
            if node.kind == "loader-worker" and (found := samples.get(node.data.get("detail", ""))):
                node.data.update({"targets": [found.id], "target_sites": [None], "provable": True})
            elif node.wait and node.wait["kind"] == "loader" and node.data.get("idle"):
                node.wait["site"] = None  # the prefetch thread has no line of the user's
