"""Facts from journals: those of living processes, and what is left of the dead."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hangsafe._base import marks
from hangsafe._diagnosis.facts import BusyStream, Death, Pool, Recording, Seen, Span, Timer, Turn
from hangsafe._diagnosis.graph import Node
from hangsafe._diagnosis.sites import Site

from . import procfs
from .journals import Journal, Journals
from .outside.pickled_code import locate_all

if TYPE_CHECKING:
    from hangsafe._native import NodeData, Snapshot

_MOST_DEATHS = 256
_MOST_RANKS = 1024
_FLAGS = {marks.HANDLERS: "handles_signals", marks.PROBED: "can_be_probed", marks.TAKES_WORK: "takes_work"}


def recording_of(journal: Journal) -> Recording:
    """Raises OSError or ValueError if it cannot be read."""
    snapshot = journal.snapshot()
    locate_all(snapshot["pid"], snapshot["nodes"])
    return _recording(snapshot, journal)


def _recording(snapshot: Snapshot, journal: Journal) -> Recording:
    facts: dict[str, Any] = dict.fromkeys(("turns", "timers", "streams", "spans", "pools", "helpers", "addresses"), ())
    facts["finished_work"] = snapshot["finished_work"]
    nodes: list[Any] = []
    for node in snapshot["nodes"]:
        role, text = marks.read(node["detail"])
        words, site = text.split(), Site(*node["site"]) if node["site"] else None
        with contextlib.suppress(ValueError):  # a journal is not trusted
            if role == marks.SELF:
                facts.update(has_agent=True, name=node["name"], parent=int(text or 0))
            elif role == marks.WORKER:
                facts["pool"] = text
            elif role in _FLAGS:
                facts[_FLAGS[role]] = True
            elif role == marks.THREADS_LEFT:
                facts["threads_left"] = int(text)
            elif role == marks.HELPER:
                facts["helpers"] += (int(text),)
            elif role == marks.ADDRESS:
                facts["addresses"] += (text,)
            elif role == marks.POOL:
                facts["pools"] += (Pool(node["name"], text.startswith("1"), text[2:]),)
            elif role == marks.SPAN:
                facts["spans"] += (_span(node, words),)
            elif role == marks.TURN:
                thread, state, at_ns, looks_for, cpu_ns, spent_ns, is_busy = words
                turn = int(thread), state, int(at_ns) / 1e9, looks_for, int(spent_ns) / 1e9, is_busy == "1"
                seen = node["progress"], node["name"], site, tuple(node["targets"]), int(cpu_ns) / 1e9
                facts["turns"] += (Turn(*turn, *seen),)
            elif role == marks.TIMER:
                owner, since_ns, due_ns, is_own, repeats = map(int, words)
                timer = Timer(node["name"], owner, since_ns / 1e9, due_ns / 1e9, bool(is_own), bool(repeats))
                facts["timers"] += (timer,) * bool(due_ns)
            elif node["kind"] == "cuda":
                facts["gpu_ops"] = node["progress"]
            elif node["kind"] == "stream" and node["detail"].startswith("busy "):
                _, _, launcher, poller, spins = node["detail"].split()
                facts["streams"] += (BusyStream(node["id"], int(launcher, 16), int(poller, 16), spins == "1"),)
        if node["kind"] not in ("fact", "span", "turn", "timer"):
            nodes.append(node)
    return Recording(journal.pid, journal.status["pid"], tuple(nodes), journal.state, snapshot["overflowed"], **facts)


def _span(node: NodeData, words: list[str]) -> Span:
    (role, key, queue, client, due_ns, is_task), (thread, task) = words, [*node["targets"], 0][:2]
    since, due = node["since_ns"] / 1e9, int(due_ns) / 1e9
    return Span(node["name"], role, since, thread, is_task == "1", task, key, queue, int(client), due)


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
                site = Site(*event["site"]) if event["site"] else None
                death = replace(death, at_ns=event["time_ns"], crash=event["text"], site=site)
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
