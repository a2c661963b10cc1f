"""One host's part of a job as JSON, and back. This is a released format: add fields, and never change one."""

from __future__ import annotations

import dataclasses
import zlib
from dataclasses import dataclass
from typing import Any

from hangsafe import _native
from hangsafe._diagnosis.facts import Seen
from hangsafe._diagnosis.graph import Node
from hangsafe._diagnosis.ranks.records import RECORD_KINDS
from hangsafe._diagnosis.sites import Site

VERSION = 1
_TEXTS = ("kind", "name", "detail", "state", "excuse")
_MOST_DRIFT_NS = 3_000_000_000


def encode(processes: list[Seen]) -> list[dict[str, Any]]:
    return [
        {"pid": each.pid, "state": each.state, "ended_ns": each.ended_ns, "nodes": list(map(_encoded, each.nodes))}
        for each in processes
    ]


def _encoded(node: Node) -> dict[str, Any]:
    facts = {name: value for name, value in node.facts.items() if isinstance(value, str)}
    data = {**node.data, "targets": []} if "op" in node.facts else node.data  # the reader makes its own edges
    return {"data": data, "facts": facts, "seen_at": node.seen_at and dataclasses.astuple(node.seen_at)[:3]}


@dataclass
class Part:
    """What one watcher said of one job in one answer. Times are on this host's clock."""

    round: int
    reports: bool
    made_ns: int
    processes: list[Seen]

    def has(self, world: str) -> bool:
        return any(node.kind == "world" and node.name == world for each in self.processes for node in each.nodes)


class Decoder:
    """For one peer. Raises ValueError, TypeError, KeyError or the like for an answer that is not in the format."""

    def __init__(self, host: str, watcher: str) -> None:
        self.watcher = watcher
        self._host = host
        # Ids that come from a pid can be the same on two hosts. The highest bits, which mark a thread, stay.
        self._salt = zlib.crc32(watcher.encode()) << 20
        self._shift_ns: int | None = None

    def set_clock(self, theirs_ns: int, ours_ns: int) -> None:
        """Only ages cross between hosts. The shift is kept steady, since a wait is known by when it began."""
        if self._shift_ns is None or abs(ours_ns - theirs_ns - self._shift_ns) > _MOST_DRIFT_NS:
            self._shift_ns = ours_ns - theirs_ns

    def part(self, data: dict[str, Any], earlier: Part | None) -> Part:
        """A node is provable only if `earlier` shows it just the same, so that it held still while others were read."""
        if earlier and earlier.round == data["round"]:
            return earlier
        before = (
            {node.id: node.facts["state_seen"] for each in earlier.processes for node in each.nodes} if earlier else {}
        )
        processes = []
        for process in data["processes"]:
            nodes = [self._node(each) for each in process["nodes"]]
            changed = [node for node in nodes if before.get(node.id) != node.facts["state_seen"]]
            for node in changed:
                node.data["provable"] = False
            confirmed = not any(node.kind in RECORD_KINDS for node in changed)
            ended_ns = self._time(process["ended_ns"])
            seen = Seen(int(process["pid"]), nodes, str(process["state"]), ended_ns, self._host, self._salt, confirmed)
            processes.append(seen)
        _native.solve([node.data for each in processes for node in each.nodes])  # checks what the judge will read
        return Part(int(data["round"]), bool(data["reports"]), self._time(data["made_ns"]), processes)

    def _time(self, theirs_ns: int) -> int:
        return int(theirs_ns) + (self._shift_ns or 0)

    def _node(self, sent: dict[str, Any]) -> Node:
        data: Any = dict(sent["data"])
        data.update({name: str(data[name]) for name in _TEXTS if name in data})
        if data.get("kind") not in (*RECORD_KINDS, "thread", "op", "stream", "launch", "captured"):
            data["detail"] = ""  # it may name a pid for a source to follow, which that host's watcher has done
        data["id"] ^= self._salt
        data["targets"] = [target ^ self._salt for target in data.get("targets", [])]
        data["site"] = _site(data.get("site"))
        data["target_sites"] = [_site(site) for site in data.get("target_sites", [])]
        data["since_ns"] = self._time(data.get("since_ns", 0))
        if wait := data.get("wait"):
            data["wait"] = {**wait, "site": _site(wait["site"]), "since_ns": self._time(wait["since_ns"])}
            data["wait"].update(raisable=False, deadline_ns=wait["deadline_ns"] and self._time(wait["deadline_ns"]))
        facts: dict[str, Any] = {str(name): str(value) for name, value in sent["facts"].items() if name != "op"}
        facts["state_seen"] = (data.get("version"), wait and wait["serial"], data["targets"], data.get("mode"))
        seen_at = _site(sent["seen_at"])
        return Node(data, 0, Site(*seen_at) if seen_at else None, facts)


def _site(sent: Any) -> tuple[str, int, str] | None:
    return (str(sent[0]), int(sent[1]), str(sent[2])) if sent else None
