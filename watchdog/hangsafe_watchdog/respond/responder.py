"""What a watcher does about one job's incidents. Any of it may take seconds."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from hangsafe._diagnosis import deaths
from hangsafe._diagnosis.causes import explain
from hangsafe._diagnosis.facts import Look
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.masking import Mask, masked_report
from hangsafe._diagnosis.ranks.records import Member
from hangsafe._diagnosis.ranks.story import story_of
from hangsafe._diagnosis.report import Report

from ..console import say
from ..evidence.jobs import Job
from ..evidence.journals import Journal, Journals
from . import reporting
from .environment import environment_of
from .incidents import IncidentLog, notify_daemon

STACKS_PATIENCE_S = 2.0


class Responder:
    def __init__(self, job: Job, journals: Journals, log: IncidentLog, notify: Path | None) -> None:
        self._job = job
        self._journals = journals
        self._log = log
        self._notify = notify
        self._unannounced: list[Path] = []
        self._unwritten = 0

    def report(self, hang: Hang, over: bool, is_ours: bool, looks: list[Look]) -> None:
        """`is_ours` is false if another host's watcher is to report it."""
        if self._job.owned and is_ours:
            try:
                with self._summary_if_late(hang):
                    spared = reporting.only_in_collectives(hang)
                    report = reporting.complete(hang, self._job, self._journals, over, spared, looks)
            except Exception as error:  # the verdict is worth more than the stacks
                report = reporting.sighting(hang, self._job, self._journals)
                report.notes.append(f"there are no stacks, because of an internal error: {error!r}.")
            self._publish(report)
            return
        report = reporting.sighting(hang, self._job, self._journals)
        report.notes.append("another watcher writes this incident's report, with the stacks.")
        pids = {pid for journal in self._journals for pid in (journal.pid, journal.status["pid"])}
        self._log.add_sighting(self._masked(report), self._job.uid, {report.job.pid, *pids})

    def report_death(self, journal: Journal) -> None:
        process = journal.process or self._job.process
        snapshot = journal.reader.snapshot()
        main_tid, snapshot["pid"] = snapshot["pid"], journal.pid
        snapshot["heartbeat_ns"] = max(snapshot["heartbeat_ns"], journal.lived_until_ns)
        with reporting.quoting(self._job, self._journals, process):
            report = deaths.last_wait(snapshot, self._job.name, journal.label, main_tid)
        if report is None:
            return
        report.environment = environment_of(self._job, process)
        report = self._masked(report)
        if not self._job.owned:
            self._log.add(report, self._job.uid)
        elif self._job.discovered:
            self._publish(report)
        else:
            say(report.summary)  # whoever is at the job's terminal has usually done it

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

    def tell_ranks(self, hang: Hang, members: list[Member]) -> None:
        """Every rank here that can be told. Their communicators are of no more use, waiting or not."""
        story = story_of(hang)
        worlds = {waiter.member.world for waiter in story.waiters} if story else set()
        journals = {journal.pid: journal for journal in self._journals if journal.alive}
        threads = [thread for member in members if member.world in worlds for thread in member.threads]
        listeners = [each for each in threads if each.wait and each.wait["kind"] == "abort" and each.pid in journals]
        summary = self._summary(hang) if listeners else ""
        for each in listeners:
            with contextlib.suppress(OSError, ValueError):
                journals[each.pid].reader.fail_wait(each.wait["serial"], summary)  # type: ignore[index]

    def finish(self) -> int:
        """Comes after the raise, which must not wait for a user's command. Returns how many reports went unwritten."""
        while self._unannounced:
            path = self._unannounced.pop(0)
            if command := self._job.settings.on_report:
                reporting.run_on_report(command, path)
        unwritten, self._unwritten = self._unwritten, 0
        return unwritten

    def _masked(self, report: Report) -> Report:
        return masked_report(report, self._job.variables)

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

    def _publish(self, report: Report) -> None:
        report = self._masked(report)
        self._log.add(report, self._job.uid)
        if self._notify:
            notify_daemon(report, self._notify)
        if path := reporting.publish(report, self._job):
            self._unannounced.append(path)
        else:
            self._unwritten += 1
