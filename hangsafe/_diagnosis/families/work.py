"""Causes and words for pieces of work, and for a job that has stopped stepping."""

from __future__ import annotations

from ..graph import Node
from ..hang import Hang
from ..rule import CYCLE, Rule
from ..sites import Site
from ..vocabulary import Relation, doing, duration, label, opening_label
from .agent import cycle_words

RELATIONS = {
    ("result", "thread"): Relation("up to", clause=True),
    ("result", "task"): Relation("up to", clause=True),
}
WAITS = {"step": "{name}"}


def _unscheduled(hang: Hang) -> Node | None:
    """Tasks that are stuck while they hold the resources are the cause themselves."""
    return next((root for root in hang.roots if "unscheduled" in root.facts), None)


def _waiters_lines(hang: Hang) -> list[Site]:
    waiters = (each for each in hang.reached if _unscheduled(hang) in hang.graph.blockers(each))
    return list(dict.fromkeys(each.site for each in waiters if each.site and each.site.is_users))


def _stepper(hang: Hang) -> Node | None:
    return next((each for each in hang.waiters if "rhythm" in each.facts), None) if hang.verdict == "slow" else None


def _rhythm_words(hang: Hang) -> dict[str, object]:
    stepper, root = _stepper(hang), hang.roots[0]
    assert stepper
    rhythm = stepper.facts["rhythm"]
    since = duration(hang.graph.now_ns / 1e9 - rhythm.last_at)
    is_busy = root.wait is not None and root.wait["kind"] == "step"
    at = f" at {root.site}" if root.site else ""
    who = opening_label(root) if root is stepper else f"It is held up by {label(root)}, which"
    return {
        "opening": f"The job has counted no step for {since}. Its {rhythm.steps} steps so far were at most "
        f"{duration(rhythm.longest_gap)} apart.",
        "where": f"{who} {'is busy' if is_busy else doing(hang.graph, root, 'slow')}{at}.",
    }


CAUSES = [
    Rule(
        "task-unscheduled",
        lambda hang: hang.verdict == "stalled" and bool(_unscheduled(hang)),
        "{why}",
        "ask for less, give the cluster more, or end the actors and tasks that hold those resources.",
        words=lambda hang: {"why": (root := _unscheduled(hang)) and root.facts["unscheduled"]},
        sites=_waiters_lines,
    ),
    Rule(
        "pool-starved",
        lambda hang: (
            hang.verdict != "slow" and hang.is_cycle and any(root.facts.get("is_unstarted") for root in hang.roots)
        ),
        "Every task that is running waits for one that is not, so probably no worker is free to run those: {cycle}.",
        "do not wait inside a task for another. With Dask, `with worker_client():` frees its thread meanwhile.",
        words=cycle_words,
    ),
    Rule(
        "wait-cycle",
        lambda hang: (
            hang.verdict != "slow" and hang.is_cycle and any(root.facts.get("is_queued") for root in hang.roots)
        ),
        CYCLE + " That call cannot start until its actor or server has finished one of these.",
        "do not wait inside an actor or a handler for a call that comes back to it, or let it run more calls at a "
        "time: make the actor async, or give the server more workers.",
        words=cycle_words,
    ),
]

STEPS_STOPPED = Rule(
    "steps-stopped",
    lambda hang: _stepper(hang) is not None,
    "{where}",
    "see whether {site} can take this long. If it can, as an evaluation may, wrap it in `with hs.expect_wait(...)`.",
    words=_rhythm_words,
)
