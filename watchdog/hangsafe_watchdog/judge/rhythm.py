"""A job that has been counting steps, and has counted none for far longer than ever before."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hangsafe._diagnosis.facts import Look, Rhythm
from hangsafe._native import thresholds as limits

from .scene import Scene

if TYPE_CHECKING:
    from hangsafe._native import Finding


def lost_rhythm(look: Look, stall_after: float) -> list[Rhythm]:
    """Those of all the processes that step, or none: one may have finished, or wait for its turn."""
    known = [each for each in look.rhythms if each.steps >= limits.RHYTHM_STEPS]
    is_lost = all(
        look.now_ns / 1e9 - each.last_at > max(stall_after, limits.RHYTHM_GAPS * each.longest_gap) for each in known
    )
    return known if is_lost else []


def steps_stopped(scene: Scene, lost: list[Rhythm], findings: list[Finding]) -> list[Finding]:
    """A finding for a thread that looks busy. One that waits has its own, or soon will."""
    job = scene.job
    threads = [job.processes[each.pid].main for each in lost if each.pid in job.processes]
    nodes = [scene.thread_node(*each.id) for each in threads]
    for node, thread in zip(nodes, threads, strict=True):
        node.facts["rhythm"] = lost[0]
        node.seen_at = node.seen_at or (thread.sample.stack.site if thread.sample.stack else None)
    busy = [
        node
        for node, thread in zip(nodes, threads, strict=True)
        if scene.now - thread.quiet_since < job.quiet_after and not node.data.get("expected_for") and not node.excuse
    ]
    is_told = any(each["verdict"] != "slow" or {node.id for node in nodes} & {*each["waiters"]} for each in findings)
    if is_told or not busy:
        return []
    ids, seconds = [node.id for node in busy], scene.now - max(each.last_at for each in lost)
    for node in busy:
        node.data["wait"] = scene.new_wait("step", "its next step", scene.now - seconds)
    key = -int(lost[0].last_at * 1000)
    return [
        {
            "key": key,
            "new": False,
            "verdict": "slow",
            "waiters": ids,
            "roots": ids,
            "quiet_for": seconds,
            "victim": None,
        }
    ]
