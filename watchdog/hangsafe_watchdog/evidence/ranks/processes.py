"""The processes of a job as the matching of ranks takes them, whichever host they are on."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass

from hangsafe._base import marks
from hangsafe._diagnosis.graph import Graph, Node
from hangsafe._diagnosis.ranks.records import Member, members_of
from hangsafe._diagnosis.sites import Site

from .. import procfs
from ..journals import Journal

_SIGNALS = {-each.value: each.name for each in signal.Signals}


@dataclass
class Seen:
    """One process's nodes, and what is known of it from outside."""

    pid: int  # as the process itself knows it
    nodes: list[Node]
    state: str = ""  # stopped, exited or dead
    ended_ns: int = 0
    host: str = ""
    salt: int = 0
    confirmed: bool = True  # for another host's: two reads in a row agree on its collectives

    def members(self, now_ns: int) -> list[Member]:
        members = members_of(self.nodes, self.pid, self.salt)
        for member in members:
            ended_ns = member.ending.data.get("since_ns", now_ns) if member.ending and member.ended else self.ended_ns
            if self.state and not (self.state == "stopped" and member.ended):
                member.state = "exited" if self.state == "dead" and member.ended else self.state
            member.ended_for = (now_ns - ended_ns) / 1e9 if member.ended else 0.0
            member.host = self.host
            member.complete &= self.confirmed
        return members


def ended_rank(journal: Journal) -> Seen | None:
    """What the journal of a process that has ended says, if that was a rank."""
    try:
        snapshot = journal.reader.snapshot()
    except (OSError, ValueError):
        return None
    nodes = [Node(data, journal.pid) for data in snapshot["nodes"]]
    worlds = [node for node in nodes if node.kind == "world"]
    if not worlds:
        return None
    seen = Seen(snapshot["pid"], nodes, "exited" if snapshot["exited"] else "dead", time.monotonic_ns())
    # A child of multiprocessing runs no exit handler, but the agent notes its exception.
    for event in snapshot["events"]:
        for node in worlds if event["kind"] == "crash" else ():
            node.facts["death"], node.seen_at = event["text"], Site(*event["site"]) if event["site"] else None
    fields = procfs.read(journal.pid, "stat").rpartition(")")[2].split() if journal.process else []
    if len(fields) >= 50 and fields[0] == "Z":
        _note_code(seen, -(int(fields[49]) & 0x7F))
    return seen


def note_signals(graph: Graph, ended: Iterable[Seen]) -> None:
    """Once a process has been reaped, only its parent knows how it died."""
    dead = {str(seen.pid): seen for seen in ended if seen.state == "dead"}
    for node in graph.nodes.values() if dead else ():
        role, text = marks.read(node.data.get("detail", ""))
        pid, _, code = text.partition(" ")
        if role == marks.CHILD_EXIT and pid in dead and code.lstrip("-").isdecimal():
            _note_code(dead[pid], int(code))


def _note_code(seen: Seen, code: int) -> None:
    for node in seen.nodes:
        if node.kind == "world" and code in _SIGNALS:
            node.facts["death"] = f"was killed by {_SIGNALS[code]}"
