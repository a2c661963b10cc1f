"""One job's incidents, from the finding that opens each to how it ended, whichever watcher found it first."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace

from hangsafe._diagnosis.blame import sites_for
from hangsafe._diagnosis.causes import rule_for
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.published import MOST_INCIDENTS, Incident
from hangsafe._diagnosis.ranks.story import story_of

_REMEMBERED_HANGS = 256
_MOST_WAITERS = 64
_LAST_FEW = 3
_AFTERMATH_S = 45.0  # Slurm and torchrun give a job 30 s between SIGTERM and SIGKILL


@dataclass
class Open:
    """A finding that stands. Those of one kind at the same lines share their incident."""

    incident: Incident
    lines: Hashable
    waiters: list[int]
    pids: list[int]  # of those in it on this host, the first waiter's first
    worlds: set[str]  # whose collectives are part of it
    began: float
    found: float = field(default_factory=time.monotonic)


class JobIncidents:
    def __init__(self) -> None:
        self.all: list[Incident] = []  # oldest first
        self.open: dict[int, Open] = {}  # by the finding's key
        self.inherited: list[Incident] = []  # open ones of an earlier watcher, which this one has yet to find again
        self._inherited_until = 0.0
        self._told: dict[str, Incident] = {}  # by another host's watcher
        self._worlds: dict[str, set[str]] = {}  # by id
        self._reported: deque[tuple[Hashable, Incident]] = deque(maxlen=_REMEMBERED_HANGS)
        self._trouble_at = -_AFTERMATH_S

    def begin(self, key: int, hang: Hang, waiters: list[int]) -> tuple[Incident, bool]:
        """Returns its incident, and whether that has yet to be reported."""
        lines = hang.verdict, frozenset(sites_for(hang))
        twins = [each.incident for each in self.open.values() if each.lines == lines and lines[1]]
        twins += [each for each in self.inherited if each.verdict == hang.verdict and {*each.waiters} & {*waiters}]
        incident, is_new = (twins[0], False) if twins else self.of(hang)
        self.inherited = [each for each in self.inherited if each is not incident]
        here = [node for node in hang.waiters if node.pid]
        incident.state, incident.waiters = "open", [*incident.waiters, *(node.id for node in here)][-_MOST_WAITERS:]
        recorded = [node.wait["since_ns"] / 1e9 for node in here if node.wait and node.wait["serial"]]
        incident.waiting_since = max(recorded, default=0.0)
        story = story_of(hang)
        worlds = self._worlds[incident.id] = {waiter.member.world for waiter in story.waiters} if story else set()
        pids = [pid for pid in dict.fromkeys(node.pid for node in [*here, *hang.roots]) if pid]
        self.open[key] = Open(incident, lines, waiters, pids, worlds, time.monotonic() - hang.seconds)
        return incident, is_new

    def of(self, hang: Hang) -> tuple[Incident, bool]:
        """The same, for a hang that may be over already."""
        identity = hang.identity
        incident = next((each for known, each in self._reported if known == identity), None)
        if is_new := incident is None:
            incident = Incident(os.urandom(6).hex(), hang.verdict, rule_for(hang).kind, "ended")
            self._reported.extend([(identity, incident)] if identity else [])
        assert incident
        self._add(incident)
        return incident, is_new

    def close(self, key: int, state: str) -> bool:
        """Returns whether that was the last of its incident's findings."""
        incident = self.open.pop(key).incident
        if is_last := all(each.incident is not incident for each in self.open.values()):
            incident.state = state
        return is_last

    def of_world(self, world: str) -> list[Incident]:
        """The open ones, and the last few others for how they ended."""
        found = [each for each in self.all if world in self._worlds.get(each.id, ())]
        return [each for each in found[:-_LAST_FEW] if each.state == "open"] + found[-_LAST_FEW:]

    def inherit(self, incidents: Iterable[Incident], seconds: float) -> None:
        """From a watcher that has gone. The open ones stay so for the `seconds` that it takes to find them again."""
        self.all, self.open, self._told = [replace(each) for each in incidents], {}, {}
        self.inherited = [each for each in self.all if each.state == "open"]
        self._inherited_until = time.monotonic() + seconds

    def check_inherited(self, oldest_wait: float, closed_as: Callable[[], str]) -> None:
        now = time.monotonic()
        for each in self.inherited:
            if now > self._inherited_until or 0 < each.waiting_since < now - oldest_wait - 1:
                each.state = closed_as()
        self.inherited = [each for each in self.inherited if each.state == "open"]

    def hear(self, told: list[Incident]) -> list[Incident]:
        """Takes all that other hosts' watchers have reported of the job, and returns those that are news."""
        states, known = {each.id: each.state for each in told}, {each.id: each for each in self.all}
        news = [replace(each, pid=0, waiters=[], waiting_since=0.0) for each in told if each.summary]
        news = [each for each in news if each.id not in known and each.state == "open"]
        for each in news:
            self._add(known.setdefault(each.id, each))
        self._told |= {name: known[name] for name in states.keys() & known.keys()}
        self.inherited = [each for each in self.inherited if each.id not in self._told]
        for each in self._told.values():
            each.state = states.get(each.id, "ended" if each.state == "open" else each.state)
        self._told = {name: each for name, each in self._told.items() if name in states}
        return news

    def note_trouble(self, is_death: bool = False) -> bool:
        """Call it on every look. Returns whether a death now would be news, and not what a hang or a death led to."""
        now = time.monotonic()
        is_hung = any(each.state == "open" and each.verdict != "slow" for each in self.all)
        is_news = not is_hung and now - self._trouble_at > _AFTERMATH_S
        if is_hung or is_death:
            self._trouble_at = now
        return is_news

    def _add(self, incident: Incident) -> None:
        earlier = [each for each in self.all if each is not incident]
        surplus = [each.id for each in earlier[:-MOST_INCIDENTS] if each.state != "open"]
        self.all = [*(each for each in earlier if each.id not in surplus), incident]
        self._worlds = {name: worlds for name, worlds in self._worlds.items() if name not in surplus}
