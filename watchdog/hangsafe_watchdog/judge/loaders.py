"""Joins a data loader's wait to its worker, in another process.

hangsafe's loader has a node for each worker with the detail "ANSWER PID". The worker's node for its sample is named
ANSWER for exactly as long as it has yet to send that answer. PyTorch's has one for each batch, with "WORKER PID".
"""

from __future__ import annotations

from .scene import Scene


def link_loaders(scene: Scene) -> None:
    nodes = list(scene.graph.nodes.values())
    samples = {node.name: node for node in nodes if node.kind == "sample"}
    for sample in samples.values():
        sample.facts["label"] = sample.data.get("detail", "a sample")
        sample.data["target_sites"] = [None] * len(sample.data.get("targets", []))  # where the worker started
    for node in nodes:
        answer, _, pid = node.data.get("detail", "").partition(" ")
        if node.kind == "loader-worker" and answer in samples:
            node.data.update({"targets": [samples[answer].id], "target_sites": [None], "provable": True})
        elif node.kind == "torch-batch" and pid.isdecimal():
            worker = scene.thread_node(int(pid))
            worker.facts["label"] = f"DataLoader worker {answer}"
            node.point_to([worker])
        elif node.wait and node.wait["kind"] == "loader" and node.data.get("idle"):
            node.wait["site"] = None  # the prefetch thread has no line of the user's
