"""Facts from journals: those of living processes, and what is left of the dead."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hangsafe._base import marks
from hangsafe._diagnosis.facts import BusyStream, Death, Recording, Seen, Timer, Turn
from hangsafe._diagnosis.graph import Node
from hangsafe._diagnosis.sites import Site

from . import procfs
from .journals import Journal, Journals
from .outside.pickled_code import locate_all

if TYPE_CHECKING:
    from hangsafe._native import Snapshot

_MOST_DEATHS = 256
_MOST_RANKS = 1024


def recording_of(journal: Journal) -> Recording:
    """Raises OSError or ValueError if it cannot be read."""
    snapshot = journal.snapshot()
    locate_all(snapshot["pid"], snapshot["nodes"])
    return _recording(snapshot, journal)


def _recording(snapshot: Snapshot, journal: Journal) -> Recording:
    facts: dict[str, Any] = {"turns": (), "timers": (), "streams": ()}
    nodes: list[Any] = []
    for node in snapshot["nodes"]:
        role, text = marks.read(node["detail"])
        words, site = text.split(), Site(*node["site"]) if node["site"] else None
        with contextlib.suppress(ValueError):  # a journal is not trusted
            if role == marks.SELF:
                facts.update(has_agent=True, name=node["name"], parent=int(text or 0))
            elif role == marks.WORKER:
                facts["pool"] = text
            elif role == marks.HANDLERS:
                facts["handles_signals"] = True
            elif role == marks.TURN:
                thread, state, at_ns, looks_for, spent_ns, is_busy = words
                turn = int(thread), state, int(at_ns) / 1e9, looks_for, int(spent_ns) / 1e9, is_busy == "1"
                facts["turns"] += (Turn(*turn, node["progress"], node["name"], site, tuple(node["targets"])),)
            elif role == marks.TIMER:
                owner, since_ns, due_ns, is_own, repeats = map(int, words)
                timer = Timer(node["name"], owner, since_ns / 1e9, due_ns / 1e9, bool(is_own), bool(repeats))
                facts["timers"] += (timer,) * bool(due_ns)
            elif node["kind"] == "cuda":
                facts["gpu_ops"] = node["progress"]
            elif node["kind"] == "stream" and node["detail"].startswith("busy "):
                _, _, launcher, poller, spins = node["detail"].split()
                facts["streams"] += (BusyStream(node["id"], int(launcher, 16), int(poller, 16), spins == "1"),)
        if role not in (marks.WORKER, marks.HANDLERS, marks.TURN, marks.TIMER):
            nodes.append(node)
    return Recording(journal.pid, journal.status["pid"], tuple(nodes), journal.state, snapshot["overflowed"], **facts)


class Dead:
    """A dead process's journal is soon removed, and others may come to wait for it much later."""

    def __init__(self) -> None:
        self.children: deque[Death] = deque(maxlen=_MOST_DEATHS)
        self.ranks: deque[Seen] = deque(maxlen=_MOST_RANKS)
        self._read: set[Path] = set()

    def remember(self, journals: Journals) -> bool:
        """Whether a rank is among those that have ended since the last call."""
        dead = {journal.path: journal for journal in journals if not journal.alive}
        latest = self.ranks[-1] if self.ranks else None
        for path in dead.keys() - self._read:
            with contextlib.suppress(OSError, ValueError):
                self._remember(dead[path], dead[path].reader.snapshot())
        self._read = set(dead)
        return bool(self.ranks) and self.ranks[-1] is not latest

    def _remember(self, journal: Journal, snapshot: Snapshot) -> None:
        own = _recording(snapshot, journal)
        code = _zombies_code(journal.pid) if journal.process else 0
        death = Death(journal.pid or own.own_pid, snapshot["now_ns"], own.parent, own.name, own.pool, code)
        # Nodes go when the interpreter does, so an exception that ends a child is among the events.
        for event in snapshot["events"]:
            parent, _, name = event["text"].partition(" ")
            if event["kind"] == "child-of" and parent.isdecimal():
                death = replace(death, parent=int(parent), name=name)
            elif event["kind"] == "worker-of":
                death = replace(death, pool=event["text"])
            elif event["kind"] == "crash":
                death = replace(death, crash=event["text"], site=Site(*event["site"]) if event["site"] else None)
        for node in snapshot["nodes"]:
            role, text = marks.read(node["detail"])
            if role == marks.SHARED_LOCK and node["targets"]:
                death.locks[text] = node["target_sites"][0]
        if snapshot["role"] == "worker":
            self.children.append(death)
        if any(node["kind"] == "world" for node in snapshot["nodes"]):
            nodes = [Node(data, journal.pid) for data in snapshot["nodes"]]
            for world in (node for node in nodes if node.kind == "world"):
                world.seen_at = death.site
                world.facts.update({"death": death.how} if death.crash or code < 0 else {})
            self.ranks.append(Seen(own.own_pid, nodes, "exited" if snapshot["exited"] else "dead", time.monotonic_ns()))


def _zombies_code(pid: int) -> int:
    """Until its parent has asked for it, the exit code is in /proc."""
    fields = procfs.read(pid, "stat").rpartition(")")[2].split()
    status = int(fields[49]) if len(fields) >= 50 and fields[0] == "Z" else 0
    return -(status & 0x7F) or status >> 8
