"""Follows one job's incidents, from the first report to the line that says they have cleared."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from hangsafe._diagnosis.blame import sites_for
from hangsafe._diagnosis.causes import rule_for
from hangsafe._diagnosis.facts import Look, Wanted
from hangsafe._diagnosis.hang import Hang, frozen_hangs
from hangsafe._diagnosis.ranks.records import Member
from hangsafe._diagnosis.vocabulary import duration

from ..console import say
from ..evidence.collector import Collector
from ..evidence.jobs import Job
from ..evidence.journals import Journal, unlink
from .policy import Judgement, Policy
from .ranks import Ranks
from .saved import Series

if TYPE_CHECKING:
    from hangsafe._native import Finding, Status

_REMEMBERED_INCIDENTS = 256
_REMEMBERED_FAULTS = 16
_OTHER_HOSTS_TURN_S = 3.0  # to see a hang that is theirs to report, before a kill or raise here removes the evidence


@dataclass(frozen=True)
class ProcessStatus:
    label: str  # its pid
    state: str  # running, stopped, exited or killed
    path: Path
    status: Status


@dataclass(frozen=True)
class JobStatus:
    """One job after one look. It never changes, so other threads may read it."""

    id: str
    name: str
    pid: int
    uid: int
    processes: list[ProcessStatus]
    open: set[tuple[str, str]]  # (verdict, cause) of each open incident
    ever: set[tuple[str, str]]  # the same, with those that have cleared
    has_root: bool  # `pid` lives, whether it has a journal or not
    stall_after: float
    collective_waits: dict[int, float] = field(default_factory=dict)  # seconds, by rank

    @property
    def state(self) -> str:
        states = {verdict for verdict, _ in self.open} | {process.state for process in self.processes}
        ages = [
            age for each in self.processes if each.state == "running" for age in each.status["oldest_waits"].values()
        ]
        if max(ages, default=0.0) > self.stall_after:
            states.add("waiting")  # with no verdict: the wait is expected, or has not been watched for long enough
        for state in "deadlock", "stalled", "stopped", "slow", "waiting", "running":
            if state in states:
                return state
        if self.has_root:
            return "running"
        killed = any(each.state == "killed" and each.status["role"] == "main" for each in self.processes)
        return "killed" if killed else "exited"


class Responder(Protocol):
    """What is to be done about incidents. Any of it may take seconds."""

    def report(self, hang: Hang, over: bool, is_ours: bool, looks: list[Look]) -> None: ...
    def report_death(self, journal: Journal) -> None: ...
    def raise_in(self, hang: Hang, serial: int | None) -> None: ...
    def tell_ranks(self, hang: Hang, members: list[Member]) -> None: ...
    def finish(self) -> int: ...


@dataclass
class _Incident:
    verdict: str
    cause: str
    lines: Hashable  # equal for hangs of one kind at the same lines, which are reported as one
    waiters: list[int]
    began: float
    found: float = field(default_factory=time.monotonic)


class JobWatch:
    """`look` is quick. It leaves whatever is slow for `respond`, and the two must not run at once."""

    def __init__(self, job: Job, collector: Collector, responder: Responder) -> None:
        self.job, self.journals = job, collector.journals
        self.errors = 0
        self.fatal: Hang | None = None  # why the job should now be ended
        self.urgent = False  # a proof is under way, here or with another host, and needs the next look soon
        self.actions: list[Callable[[], None]] = []
        self._id = os.urandom(6).hex()
        self._collector, self._responder = collector, responder
        self._policy, self._series = Policy(job.stall_after, job.settings.kill_after), Series()
        self._wanted, self._is_quiet, self._whole_at = Wanted(), False, time.monotonic()
        self._open: dict[int, _Incident] = {}
        self._ever: set[tuple[str, str]] = set()
        self._reported: deque[object] = deque(maxlen=_REMEMBERED_INCIDENTS)
        self._faults: deque[str] = deque(maxlen=_REMEMBERED_FAULTS)
        # The journals of processes whose end has been reported, or was this watcher's doing.
        self._killed: set[Path] = set()

    def look(self) -> None:
        self.fatal = None
        self._guarded(self._look)
        if self.fatal:
            self._killed = {journal.path for journal in self.journals}

    def respond(self) -> None:
        actions, self.actions = self.actions, []
        for action in actions:
            self._guarded(action)
        self.errors += self._responder.finish()

    def status(self) -> JobStatus:
        job = self.job
        processes = [ProcessStatus(each.label, each.state, each.path, each.status) for each in self.journals]
        waited = [each for each in self.journals if each.alive and "collective" in each.status["wait_durations"]]
        seconds = {
            members[-1].rank: each.status["wait_durations"]["collective"]["seconds"]
            for each in waited
            if (members := self._collector.places().get(each.path))
        }
        return JobStatus(
            id=self._id,
            name=job.name,
            pid=job.process.pid,
            uid=job.uid,
            processes=processes,
            open={(each.verdict, each.cause) for each in self._open.values()},
            ever={*self._ever},
            has_root=not job.discovered,
            stall_after=job.stall_after,
            collective_waits=seconds,
        )

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:  # a fault in the watcher must not take the job's supervisor down with it
            self.errors += 1
            if repr(error) not in self._faults:
                self._faults.append(repr(error))
                say(f"internal error while watching {self.job.name}, which runs on: {error!r}")

    def _look(self) -> None:
        self._collector.refresh()
        has_proof = False
        for journal in self.journals:
            has_proof |= self._read_frozen(journal)
            if journal.state == "killed" and journal.status["role"] == "main" and journal.path not in self._killed:
                self._killed = {journal.path, *(each.path for each in self.journals if each.path in self._killed)}
                self.actions.append(partial(self._responder.report_death, journal))
        self._judge(has_proof)
        if not self.actions:  # which may need them
            self.journals.retire_spent(remove=self.job.owned)

    def _read_frozen(self, journal: Journal) -> bool:
        """Reports what the job's own watchdog has raised. Returns whether it found a deadlock that still stands."""
        stands = False
        for path, snapshot in journal.frozen_incidents():
            raised = bool(snapshot and snapshot["incident"] and snapshot["incident"]["victim"])
            for hang in frozen_hangs(snapshot) if snapshot else ():
                # One of the standard library's waits needs the policy, which knows what else could end it.
                is_sure = hang.verdict != "deadlock" or any(
                    each.wait and each.wait["raisable"] for each in hang.waiters
                )
                if is_sure and (raised or not journal.alive):
                    self._report_once(hang, over=True, is_ours=True)
                stands |= not raised
                if self.job.settings.on_hang == "kill" and hang.verdict == "stalled" and self.job.owned:
                    self.fatal = hang if hang.seconds >= self.job.settings.kill_after else self.fatal
            if self.job.owned:
                self.actions.append(partial(unlink, path))
        return stands

    def _judge(self, has_proof: bool) -> None:
        collector, oldest, now = self._collector, self._collector.oldest_wait(), time.monotonic()
        if self.job.discovered and {journal.state for journal in self.journals if journal.alive} == {"stopped"}:
            return  # by Ctrl-Z, a scheduler or a debugger; `hangsafe run` would have been suspended with it
        is_pressing = has_proof or self.urgent or bool(self._open) or oldest >= self._worth_a_graph()
        if not is_pressing and (self.job.discovered or not collector.is_due()):
            return
        # A launcher may start another program at any time, and a lead that polls a GPU without pause looks busy.
        may_hide = self._wanted.leads != [self.job.process.pid] or collector.records_cuda
        whole = is_pressing or self._is_quiet or (may_hide and now - self._whole_at > self.job.stall_after / 2)
        look = collector.look(self._wanted, whole)
        self._series.add(look)
        judgement = self._policy.judge(look)
        self._wanted, self._is_quiet = judgement.wanted, judgement.is_quiet
        self.urgent = oldest == math.inf or judgement.is_urgent
        if judgement.ranks:
            self._whole_at = now
            collector.offer(judgement.ranks.local() if judgement.ranks.members else [])
            self._follow_incidents(judgement, judgement.ranks)

    def _worth_a_graph(self) -> float:
        """How old a wait must be, in seconds."""
        if self.job.discovered and not self.job.ranks:
            journals = list(self.journals)
            # A lone process's watchdog thread proves its deadlocks, and vouches for the first half of a stall.
            if len(journals) == 1 and journals[0].status["heartbeat_ns"]:
                return self.job.stall_after * 0.4
        # Early enough for the judge to have seen most of a wait by the time that it is overdue.
        return min(self.job.stall_after / 4, 0.5)

    def _follow_incidents(self, judgement: Judgement, ranks: Ranks) -> None:
        findings, settings = {finding["key"]: finding for finding in judgement.findings}, self.job.settings
        earlier = dict(self._open)
        for key, finding in findings.items():
            if key not in self._open:
                self._open[key] = self._begin(finding, judgement, ranks)
        still_hung = {waiter for each in findings.values() if each["verdict"] != "slow" for waiter in each["waiters"]}
        for key in earlier.keys() - findings.keys():
            if still_hung.isdisjoint(self._open.pop(key).waiters):  # else it has only become another incident
                self._say_cleared(earlier[key])

        tells_ranks = settings.on_hang == "raise" and bool(ranks.members)
        for key, finding in findings.items() if self.job.owned else ():
            kills = settings.on_hang == "kill" and finding is judgement.fatal
            if kills or (tells_ranks and finding["verdict"] == "deadlock"):
                hang = Hang.found(finding, judgement.graph)
                if ranks.is_ours(hang) or time.monotonic() - self._open[key].found > _OTHER_HOSTS_TURN_S:
                    if kills:
                        self.fatal = hang
                    else:  # on every look, because a journal's mailbox holds one request
                        self.actions.append(partial(self._responder.tell_ranks, hang, ranks.members))

    def _begin(self, finding: Finding, judgement: Judgement, ranks: Ranks) -> _Incident:
        hang = Hang.found(finding, judgement.graph)
        lines = hang.verdict, frozenset(sites_for(hang))
        if twin := next((each for each in self._open.values() if each.lines == lines and lines[1]), None):
            cause = twin.cause
        else:
            cause = self._report_once(hang, over=False, is_ours=ranks.is_ours(hang))
        if self.job.owned and self.job.settings.on_hang == "raise":
            self.actions.append(partial(self._responder.raise_in, hang, finding["victim"]))
        return _Incident(hang.verdict, cause, lines, finding["waiters"], time.monotonic() - hang.seconds)

    def _report_once(self, hang: Hang, over: bool, is_ours: bool) -> str:
        """Returns the cause."""
        cause, identity = rule_for(hang).kind, hang.identity
        self._ever.add((hang.verdict, cause))
        if identity not in self._reported:
            self._reported.extend([identity] if identity else [])
            looks = [] if over else self._series.looks()
            self.actions.append(partial(self._responder.report, hang, over, is_ours, looks))
        return cause

    def _say_cleared(self, incident: _Incident) -> None:
        journals = list(self.journals)
        goes_on = any(journal.alive for journal in journals) if journals else bool(self.job.process.now())
        is_last = all(each.lines != incident.lines for each in self._open.values())
        if incident.verdict != "slow" and self.job.owned and goes_on and is_last:
            noun = "stall" if incident.verdict == "stalled" else incident.verdict
            say(f"the {noun} in {self.job.name} cleared after {duration(time.monotonic() - incident.began)}")
