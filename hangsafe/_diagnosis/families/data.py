"""Causes and words for the data loader."""

from __future__ import annotations

from ..graph import Node
from ..hang import Hang
from ..rule import Rule
from ..vocabulary import Relation, doing, label

LABELS = {"batch": "batch {name}", "loader-worker": "loader worker {name}"}
RELATIONS = {
    ("batch", "thread"): Relation("fetched by", clause=True),
    ("loader-worker", "sample"): Relation("which is loading", clause=True),
    ("sample", "thread"): Relation("is being loaded by"),
}


def _workers(hang: Hang) -> list[Node]:
    return [node for node in hang.reached if node.kind == "loader-worker"]


def _words(hang: Hang) -> dict[str, object]:
    worker = _workers(hang)[0]
    samples = hang.graph.blockers(worker)
    if not samples:  # the watcher cannot see the worker's journal, or it has none yet
        return {"worker": label(worker), "sample": "its next batch", "state": "It has not answered"}
    root = hang.roots[0]
    subject = "It" if root in hang.graph.blockers(samples[0]) else f"It is held up by {label(root)}, which"
    state = f"{subject} {doing(hang.graph, root, hang.verdict)}" + (f" at {root.site}" if root.site else "")
    return {"worker": f"{label(worker)} (pid {samples[0].pid})", "sample": label(samples[0]), "state": state}


CAUSES = [
    Rule(
        "loader-worker-stuck",
        lambda hang: hang.verdict == "stalled" and bool(_workers(hang)),
        "The batch needs {worker}, which is stuck on {sample}. {state}; no progress was seen, though a poll that "
        "would have ended looks the same.",
        "load {sample} by itself, with num_workers=0. If it only hangs in a worker, the fork may have copied a held "
        'lock or an open connection: pass multiprocessing_context="spawn".',
        words=_words,
    ),
]
