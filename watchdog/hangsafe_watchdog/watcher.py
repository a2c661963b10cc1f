"""The one watcher. `hangsafe run` and the reporter differ only in the jobs that they give it."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hangsafe import _native
from hangsafe.diagnosis.causes import explain, rule_for
from hangsafe.diagnosis.graph import Graph
from hangsafe.diagnosis.hang import Hang, frozen_hangs
from hangsafe.diagnosis.vocabulary import duration
from hangsafe.settings import Settings

from .console import say
from .jobs import Job
from .journals import Journals
from .reporting import publish
from .sources import SOURCES

if TYPE_CHECKING:
    from hangsafe._native import Finding, Status

_REMEMBERED_INCIDENTS = 256


@dataclass(frozen=True)
class JobStatus:
    """One job after one look. It never changes, so other threads may read it."""

    name: str
    pid: int
    processes: list[Status]
    hung: set[tuple[str, str]]  # (verdict, cause) of each open deadlock or stall
    incidents: Counter[tuple[str, str]]


@dataclass
class _Incident:
    verdict: str
    cause: str
    waiters: list[int]
    began: float


class Watcher:
    def __init__(self, settings: Settings) -> None:
        self.interval = min(max(settings.stall_after / 10, 0.05), 0.25)
        self.statuses: list[JobStatus] = []
        self._settings = settings
        self._watches: dict[Job, JobWatch] = {}

    def look(self, jobs: Iterable[Job]) -> list[Job]:
        """Call every `interval` seconds. Returns the jobs that --on-hang kill says to end."""
        self._watches = {job: self._watches.get(job) or JobWatch(job, self._settings) for job in jobs}
        doomed = [job for job, watch in self._watches.items() if watch.look()]
        self.statuses = [watch.status() for watch in self._watches.values()]
        return doomed


class JobWatch:
    """Follows one job's incidents, from the first report to the line that says they have cleared."""

    def __init__(self, job: Job, settings: Settings) -> None:
        self._job = job
        self._settings = settings
        self._journals = Journals()
        self._sources = [source(job, self._journals) for source in SOURCES]
        self._judge = _native.Judge(settings.stall_after)
        self._open: dict[int, _Incident] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._reported: deque[object] = deque(maxlen=_REMEMBERED_INCIDENTS)
        self._faults: set[str] = set()

    def look(self) -> bool:
        """Whether the job should be ended."""
        try:
            self._journals.refresh(self._job.journal_paths())
            fatal = self._read_frozen() | self._judge_graph()
            self._journals.retire_spent(remove=self._job.owned)
        except Exception as error:  # a fault in the watcher must not take the job's supervisor down with it
            if repr(error) not in self._faults:
                self._faults.add(repr(error))
                say(f"internal error while watching {self._job.name}, which runs on: {error!r}")
            return False
        return fatal and self._job.owned and self._settings.on_hang == "kill"

    def status(self) -> JobStatus:
        hung = {(each.verdict, each.cause) for each in self._open.values() if each.verdict != "slow"}
        processes = [journal.status for journal in self._journals]
        return JobStatus(self._job.name, self._job.process.pid, processes, hung, self._counts.copy())

    def _read_frozen(self) -> bool:
        fatal = False
        for journal in self._journals:
            for snapshot in journal.frozen_incidents(remove=self._job.owned):
                raised = bool(snapshot["incident"] and snapshot["incident"]["victim"])
                for hang in frozen_hangs(snapshot):
                    self._report_once(hang, over=raised or not journal.alive)
                    fatal |= self._is_fatal(hang.verdict, hang.seconds)
        return fatal

    def _judge_graph(self) -> bool:
        # Early enough for the judge to have seen most of a wait by the time that it is overdue.
        worth_a_graph = min(self._settings.stall_after / 4, 0.5)
        if not self._open and max(source.oldest_wait() for source in self._sources) < worth_a_graph:
            return False
        graph = Graph(time.monotonic_ns())
        for source in self._sources:
            source.add_to(graph)
        findings = {finding["key"]: finding for finding in self._judge.observe(graph.data())}

        still_hung = {waiter for each in findings.values() if each["verdict"] != "slow" for waiter in each["waiters"]}
        for key in self._open.keys() - findings.keys():
            incident = self._open.pop(key)
            if still_hung.isdisjoint(incident.waiters):  # else it has only become another incident
                self._say_cleared(incident)
        for key, finding in findings.items():
            if key not in self._open:
                self._open[key] = self._begin(finding, graph)
        return any(self._is_fatal(each["verdict"], each["quiet_for"]) for each in findings.values())

    def _begin(self, finding: Finding, graph: Graph) -> _Incident:
        hang = Hang.found(finding, graph)
        incident = _Incident(
            hang.verdict, rule_for(hang).kind, finding["waiters"], began=time.monotonic() - hang.seconds
        )
        self._report_once(hang, over=False)
        if finding["victim"] and self._job.owned and self._settings.on_hang == "raise":
            self._raise_in(hang, finding["victim"])
        return incident

    def _raise_in(self, hang: Hang, serial: int) -> None:
        """A deadlock that one journal proves is raised by that process's own watchdog, so this is for the rest."""
        victim = next((node for node in hang.waiters if node.wait and node.wait["serial"] == serial), None)
        if victim is None or len({node.pid for node in hang.reached}) == 1:
            return
        for journal in self._journals:
            if journal.status["pid"] == victim.pid:
                journal.reader.fail_wait(serial, explain(hang)[0])

    def _report_once(self, hang: Hang, over: bool) -> None:
        identity = hang.identity
        if identity in self._reported:
            return
        if identity:
            self._reported.append(identity)
        self._counts[hang.verdict, rule_for(hang).kind] += 1
        if self._job.owned:
            processes = [journal.process for journal in self._journals if journal.process]
            publish(hang, self._job, processes, self._settings.report_dir, over)

    def _is_fatal(self, verdict: str, quiet_for: float) -> bool:
        return verdict == "deadlock" or (verdict == "stalled" and quiet_for >= self._settings.kill_after)

    def _say_cleared(self, incident: _Incident) -> None:
        if incident.verdict != "slow" and self._job.owned and any(journal.alive for journal in self._journals):
            noun = "stall" if incident.verdict == "stalled" else incident.verdict
            say(f"the {noun} in {self._job.name} cleared after {duration(time.monotonic() - incident.began)}")
