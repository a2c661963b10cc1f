"""Follows one job's incidents, from the first report to the line that says they have cleared."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hangsafe import _native
from hangsafe._diagnosis.causes import rule_for
from hangsafe._diagnosis.graph import Graph
from hangsafe._diagnosis.hang import Hang, frozen_hangs
from hangsafe._diagnosis.vocabulary import duration

from ..console import say
from ..evidence.jobs import Job
from ..evidence.journals import Journal, Journals, unlink
from ..respond.incidents import IncidentLog
from ..respond.responder import Responder
from .sources import SOURCES

if TYPE_CHECKING:
    from hangsafe._native import Finding, Status

_REMEMBERED_INCIDENTS = 256
_REMEMBERED_FAULTS = 16
_OTHER_HOSTS_TURN_S = 3.0  # to see a hang that is theirs to report, before a kill here removes the evidence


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
    facts: dict[str, object] = field(default_factory=dict)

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


@dataclass
class _Incident:
    verdict: str
    cause: str
    waiters: list[int]
    began: float
    found: float = field(default_factory=time.monotonic)


class JobWatch:
    """`look` is quick. It leaves whatever is slow for `respond`, and the two must not run at once."""

    def __init__(self, job: Job, log: IncidentLog, notify: Path | None = None) -> None:
        self.job = job
        self._id = os.urandom(6).hex()
        self.journals = Journals(trusted=not job.discovered)
        self.sources = [source(job, self.journals) for source in SOURCES]
        self.judge = _native.Judge(job.stall_after)
        self.errors = 0
        self.fatal: Hang | None = None  # why the job should now be ended
        self.actions: list[Callable[[], None]] = []
        self._responder = Responder(job, self.journals, self.sources, log, notify)
        self._open: dict[int, _Incident] = {}
        self._ever: set[tuple[str, str]] = set()
        self._reported: deque[object] = deque(maxlen=_REMEMBERED_INCIDENTS)
        self._faults: deque[str] = deque(maxlen=_REMEMBERED_FAULTS)
        self._mourned: set[Path] = set()
        self._ended: set[Path] = set()  # the journals of processes that this watcher has had ended
        self._pressed = False
        self._facts: dict[str, object] = {}
        self._fact_hooks = self._responder.hooks("facts")

    @property
    def urgent(self) -> bool:
        """A proof is under way, here or with another host, and needs the next look soon."""
        return self._pressed or self.judge.suspicious

    def look(self) -> None:
        self.fatal = None
        self._guarded(self._look)
        if self.fatal:
            self.actions.append(partial(self._responder.before_kill, self.fatal))
            self._ended = {journal.path for journal in self.journals}

    def respond(self) -> None:
        actions, self.actions = self.actions, []
        for action in [*actions, self._responder.announce]:
            self._guarded(action)
        self.errors += self._responder.unwritten
        self._responder.unwritten = 0

    def status(self) -> JobStatus:
        job = self.job
        processes = [ProcessStatus(each.label, each.state, each.path, each.status) for each in self.journals]
        now_open = {(each.verdict, each.cause) for each in self._open.values()}
        return JobStatus(
            id=self._id,
            name=job.name,
            pid=job.process.pid,
            uid=job.uid,
            processes=processes,
            open=now_open,
            ever={*self._ever},
            has_root=not job.discovered,
            stall_after=job.stall_after,
            facts=self._facts,
        )

    def graph(self) -> Graph:
        graph = Graph(time.monotonic_ns())
        for source in self.sources:
            source.add_to(graph)
        return graph

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:  # a fault in the watcher must not take the job's supervisor down with it
            self.errors += 1
            if repr(error) not in self._faults:
                self._faults.append(repr(error))
                say(f"internal error while watching {self.job.name}, which runs on: {error!r}")

    def _look(self) -> None:
        self.journals.refresh(self.job.journal_paths())
        for journal in self.journals:
            self._read_frozen(journal)
            if journal.state == "killed":
                self._mourn(journal)
        self._judge_graph()
        if self._fact_hooks:
            self._facts = {name: value for facts in self._fact_hooks for name, value in facts().items()}
        if not self.actions:  # which may need them
            self.journals.retire_spent(remove=self.job.owned)

    def _read_frozen(self, journal: Journal) -> None:
        for path, snapshot in journal.frozen_incidents():
            if snapshot and not any(defers(snapshot) for defers in self._responder.hooks("defers")):
                raised = bool(snapshot["incident"] and snapshot["incident"]["victim"])
                for hang in frozen_hangs(snapshot):
                    self._report_once(hang, over=raised or not journal.alive)
                    if self._is_overdue(hang.verdict, hang.seconds):
                        self.fatal = self.fatal or hang
            if self.job.owned:
                self.actions.append(partial(unlink, path))

    def _mourn(self, journal: Journal) -> None:
        if journal.path in self._mourned:
            return
        self._mourned = {journal.path, *(each.path for each in self.journals if each.path in self._mourned)}
        if journal.status["role"] == "main" and journal.path not in self._ended:
            self.actions.append(partial(self._responder.report_death, journal))

    def _judge_graph(self) -> None:
        oldest = max([source.oldest_wait() for source in self.sources])
        self._pressed = oldest == math.inf
        if (not self._open and oldest < self._worth_a_graph()) or self._is_suspended():
            return
        graph = self.graph()
        findings = {finding["key"]: finding for finding in self.judge.observe(graph.data())}

        still_hung = {waiter for each in findings.values() if each["verdict"] != "slow" for waiter in each["waiters"]}
        for key in self._open.keys() - findings.keys():
            incident = self._open.pop(key)
            if still_hung.isdisjoint(incident.waiters):  # else it has only become another incident
                self._say_cleared(incident)
        for key, finding in findings.items():
            if key not in self._open:
                self._open[key] = self._begin(finding, graph)
            if self.job.owned:
                self._act_on(finding, graph, self._open[key])

    def _act_on(self, finding: Finding, graph: Graph, incident: _Incident) -> None:
        raising = finding["verdict"] == "deadlock" and self.job.settings.on_hang == "raise"
        overdue = self._is_overdue(finding["verdict"], finding["quiet_for"])
        if not (overdue or (raising and self._responder.hooks("act"))):
            return
        hang = Hang.found(finding, graph)
        if raising:  # on every look, because a journal's mailbox holds one request
            self.actions.append(partial(self._responder.act, hang))
        if overdue or any(is_fatal(hang) for is_fatal in self._responder.hooks("is_fatal")):
            if self._responder.is_ours(hang) or time.monotonic() - incident.found > _OTHER_HOSTS_TURN_S:
                self.fatal = self.fatal or hang

    def _worth_a_graph(self) -> float:
        """How old a wait must be, in seconds."""
        if self.job.discovered and not self.job.ranks:
            journals = list(self.journals)
            # A lone process's watchdog thread proves its deadlocks, and vouches for the first half of a stall.
            if len(journals) == 1 and journals[0].status["heartbeat_ns"]:
                return self.job.stall_after * 0.4
        # Early enough for the judge to have seen most of a wait by the time that it is overdue.
        return min(self.job.stall_after / 4, 0.5)

    def _is_suspended(self) -> bool:
        """By Ctrl-Z, a scheduler or a debugger. `hangsafe run` would have been suspended with it."""
        return self.job.discovered and {journal.state for journal in self.journals if journal.alive} == {"stopped"}

    def _begin(self, finding: Finding, graph: Graph) -> _Incident:
        hang = Hang.found(finding, graph)
        self._report_once(hang, over=False)
        if self.job.owned and self.job.settings.on_hang == "raise":
            self.actions.append(partial(self._responder.raise_in, hang, finding["victim"]))
        return _Incident(hang.verdict, rule_for(hang).kind, finding["waiters"], time.monotonic() - hang.seconds)

    def _report_once(self, hang: Hang, over: bool) -> None:
        self._ever.add((hang.verdict, rule_for(hang).kind))
        identity = hang.identity
        if identity in self._reported:
            return
        if identity:
            self._reported.append(identity)
        self.actions.append(partial(self._responder.report, hang, over))

    def _is_overdue(self, verdict: str, quiet_for: float) -> bool:
        settings = self.job.settings
        overdue = verdict == "deadlock" or (verdict == "stalled" and quiet_for >= settings.kill_after)
        return overdue and self.job.owned and settings.on_hang == "kill"

    def _say_cleared(self, incident: _Incident) -> None:
        if incident.verdict != "slow" and self.job.owned and self._goes_on():
            noun = "stall" if incident.verdict == "stalled" else incident.verdict
            say(f"the {noun} in {self.job.name} cleared after {duration(time.monotonic() - incident.began)}")

    def _goes_on(self) -> bool:
        journals = list(self.journals)
        return any(journal.alive for journal in journals) if journals else bool(self.job.process.now())
