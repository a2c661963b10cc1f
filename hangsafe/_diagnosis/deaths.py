"""What a process was waiting for when it was killed. Its journal outlives it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hangsafe._base import marks
from hangsafe._diagnosis import report as model
from hangsafe._diagnosis.chain import chain_for
from hangsafe._diagnosis.describe import timestamp
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.vocabulary import duration, label

from .timeline import events_before, graph_of, waits_in

if TYPE_CHECKING:
    from hangsafe._native import Snapshot

_HINT = (
    "find out who ended it: a time limit, a person, or the kernel for lack of memory (see `dmesg`). If the wait was "
    "long, it may have been ended for hanging there."
)


def last_wait(snapshot: Snapshot, name: str, pid_label: str, main_tid: int) -> model.Report | None:
    """None unless its work was held up: helper threads are always waiting for something."""
    if any(node["detail"].startswith(marks.mark(marks.SPAN, marks.SERVICE)) for node in snapshot["nodes"]):
        return None  # a framework ends its own processes as it sees fit
    graph = graph_of(snapshot)
    waits = [
        each
        for each in waits_in(graph)
        if each.node.data.get("tid") == main_tid or (each.node.wait and each.node.wait["raisable"])
    ]
    if not waits:
        return None
    first = min(waits, key=lambda each: each.node.data.get("tid") != main_tid)
    reached = graph.reach([first.node])
    ends = [node for node in reached if not graph.blockers(node)] or list(reached)
    site = first.node.site
    summary = (
        f"{name} (pid {pid_label}) was killed when {label(first.node)} had waited {duration(first.seconds)} "
        f"for {first.awaited}{f' at {site}' if site else ''}."
    )
    cause = model.Cause("killed-waiting", _HINT, [site.quoted()] if site else [])
    report = model.Report("killed", summary, cause, timestamp(), first.seconds, model.Job(name, snapshot["pid"]))
    # Whether it was moving is not known, so the chain stops short of the line that would say.
    chain = chain_for(Hang("stalled", graph, [first.node], ends))
    report.chain = [link for link in chain if not (link.at_fault and len(link.parties) == 1 and link.depth)]
    report.events = events_before(graph, reached, [snapshot])
    return report
