"""Causes and words for replicas."""

from __future__ import annotations

from ..graph import Node
from ..hang import Hang
from ..rule import Rule, roots_of
from ..vocabulary import Relation, label, listed

_BARRIER = "replica-barrier"


def _are_at_different_barriers(hang: Hang) -> bool:
    only_barriers = all(root.kind in ("thread", _BARRIER) for root in hang.roots)
    return hang.verdict == "deadlock" and only_barriers and len(roots_of(hang, _BARRIER)) > 1


def _place(barrier: Node) -> str:
    return barrier.name if barrier.name.startswith("the end of") else f'layer "{barrier.name}"'


def _barrier_words(hang: Hang) -> dict[str, object]:
    places = []
    for barrier in sorted(roots_of(hang, _BARRIER), key=lambda node: node.name):
        there = [node for node in hang.graph.nodes.values() if node.wait and barrier in hang.graph.blockers(node)]
        names = sorted((label(node) for node in there), key=lambda name: (len(name), name))
        places.append(f"{listed(names)} {'is' if len(names) == 1 else 'are'} at {_place(barrier)}")
    return {"opening": "The replicas of a DataParallel reached different barriers:", "places": "; ".join(places)}


CAUSES = [
    Rule(
        "replica-mismatch",
        _are_at_different_barriers,
        "{places}.",
        "make every replica run the same SyncBatchNorm layers in the same order. Look above {site} for a branch on the "
        "data or on a random number, and decide it once, outside the model.",
        words=_barrier_words,
    ),
]
LABELS = {_BARRIER: 'barrier "{name}"', "replicas": "the replicas' {name}"}
RELATIONS = {
    (_BARRIER, "thread"): Relation("has not been reached by"),
    ("replicas", "thread"): Relation("is not over for"),
}
