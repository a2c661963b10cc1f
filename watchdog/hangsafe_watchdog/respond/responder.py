"""What a watcher does about one job's incidents. Any of it may take seconds."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from hangsafe._diagnosis import deaths
from hangsafe._diagnosis.causes import explain
from hangsafe._diagnosis.describe import timestamp
from hangsafe._diagnosis.facts import Look
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.masking import Mask, masked_report
from hangsafe._diagnosis.published import Incident
from hangsafe._diagnosis.ranks.records import Member
from hangsafe._diagnosis.report import Cause, Report

from ..console import say
from ..evidence.collector import Collector
from ..evidence.jobs import Job
from ..evidence.journals import Journal
from . import reporting
from .environment import environment_of
from .incidents import IncidentLog, Outbox

STACKS_PATIENCE_S = 2.0


class Responder:
    """`outbox` is for a watcher that is not the daemon."""

    def __init__(self, job: Job, collector: Collector, log: IncidentLog, outbox: Outbox | None) -> None:
        self._job = job
        self._collector, self._journals = collector, collector.journals
        self._log = log
        self._outbox = outbox
        self._unannounced: list[Path] = []
        self._unwritten = 0

    def report(self, hang: Hang, incident: Incident, over: bool, is_ours: bool, looks: list[Look]) -> None:
        """`is_ours` is false if another host's watcher is to report it."""
        if not (self._job.owned and is_ours):
            report = reporting.sighting(hang, self._job, self._journals)
            report.notes.append("another host's watcher writes this incident's report, with the stacks.")
            report.written_on = "another host"
            self._keep(self._finished(report, incident), incident.state)
            return
        try:
            with self._summary_if_late(hang):
                spared = reporting.only_in_collectives(hang)
                report = reporting.complete(hang, self._job, self._collector, over, spared, looks)
        except Exception as error:  # the verdict is worth more than the stacks
            report = reporting.sighting(hang, self._job, self._journals)
            report.notes.append(f"there are no stacks, because of an internal error: {error!r}.")
        self._publish(self._finished(report, incident), incident.state)

    def lacks_report_of(self, incident: Incident) -> bool:
        """A daemon's links must lead somewhere, even if the one before it kept its reports in another folder."""
        return self._outbox is None and all(each.incident.id != incident.id for each in self._log.records())

    def relay(self, incident: Incident, host: str, concerns_this_host: bool) -> None:
        """One that the watcher of rank 0 has reported."""
        note = f"the whole report, with the stacks, was written by rank 0's watcher on {host}."
        cause = Cause(incident.cause, sites=[incident.site] if incident.site else [], ranks=incident.ranks)
        report = Report(incident.verdict, incident.summary, cause, timestamp(), notes=[note], written_on=host)
        report.job.name = self._job.name
        self._keep(self._finished(report, incident), incident.state)
        if concerns_this_host and incident.verdict != "slow":
            say(f"{incident.summary} The report is on {host}.")

    def report_death(self, journal: Journal, is_news: bool) -> None:
        """One that is not news follows a hang or another death, and a report of it would bury that."""
        process = journal.process or self._job.process
        snapshot = journal.reader.snapshot()
        main_tid, snapshot["pid"] = snapshot["pid"], journal.pid
        snapshot["heartbeat_ns"] = max(snapshot["heartbeat_ns"], journal.lived_until_ns)
        with reporting.quoting(self._job, self._journals, process):
            report = deaths.last_wait(snapshot, self._job.name, journal.label, main_tid)
        if report is None:
            return
        report.environment = environment_of(self._job, process)
        report = self._finished(report, Incident(os.urandom(6).hex(), report.verdict, report.cause.kind))
        if not self._job.discovered and (is_news or not self._job.ranks):
            say(report.summary)  # whoever is at the job's terminal has usually done it
        if is_news:
            (self._publish if self._job.discovered else self._keep)(report, "ended")

    def raise_in(self, hang: Hang, serial: int | None) -> None:
        """A deadlock that one journal proves is raised by that process's own watchdog, so this is for the rest."""
        victim = next((node for node in hang.waiters if node.wait and node.wait["serial"] == serial), None)
        spans_processes = len({node.pid for node in hang.reached}) > 1
        # Ranks are all told, by `tell_ranks`.
        if serial and victim and spans_processes and all(node.kind != "collective" for node in hang.reached):
            summary = self._summary(hang)
            for journal in self._journals:
                if journal.pid == victim.pid and journal.alive:
                    journal.reader.fail_wait(serial, summary)

    def tell_ranks(self, incident: Incident, members: list[Member]) -> None:
        """Every one of these that can be told. Their communicators are of no more use, waiting or not."""
        journals = {journal.pid: journal for journal in self._journals if journal.alive}
        threads = [thread for member in members for thread in member.threads]
        listeners = [each for each in threads if each.wait and each.wait["kind"] == "abort" and each.pid in journals]
        for each in listeners:
            with contextlib.suppress(OSError, ValueError):
                journals[each.pid].reader.fail_wait(each.wait["serial"], incident.summary)  # type: ignore[index]

    def finish(self) -> int:
        """Comes after the raise, which must not wait for a user's command. Returns how many reports went unwritten."""
        if self._outbox:
            self._outbox.deliver()
        while self._unannounced:
            path = self._unannounced.pop(0)
            if command := self._job.settings.on_report:
                reporting.run_on_report(command, path)
        unwritten, self._unwritten = self._unwritten, 0
        return unwritten

    def _finished(self, report: Report, incident: Incident) -> Report:
        report.id, report.job.id, report.job.labels = incident.id, self._job.about.id, self._job.about.labels
        report = masked_report(report, self._job.variables)
        incident.take_words_from(report)
        return report

    def _summary(self, hang: Hang) -> str:
        with reporting.quoting(self._job, self._journals, self._job.process):
            return Mask(self._job.variables)(explain(hang)[0])

    @contextlib.contextmanager
    def _summary_if_late(self, hang: Hang) -> Iterator[None]:
        """py-spy and NVML can take all of their deadlines, and the verdict needs neither."""
        if hang.verdict == "slow":
            yield
            return
        summary = self._summary(hang)
        timer = threading.Timer(STACKS_PATIENCE_S, say, [f"{self._job.name}: {summary} The report awaits its stacks."])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _keep(self, report: Report, state: str, path: Path | None = None) -> None:
        if self._job.owned:  # else the job's own watcher sends its report
            self._log.add(report, self._job.uid, path, state)
            if self._outbox:
                self._outbox.put(report)

    def _publish(self, report: Report, state: str) -> None:
        path = reporting.publish(report, self._job)
        self._keep(report, state, path)
        if path:
            self._unannounced.append(path)
        else:
            self._unwritten += 1
