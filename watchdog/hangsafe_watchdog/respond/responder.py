"""What a watcher does about one job's incidents. Any of it may take seconds."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hangsafe._diagnosis import deaths
from hangsafe._diagnosis.causes import explain
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.report import Report

from ..console import say
from ..evidence.jobs import Job
from ..evidence.journals import Journal, Journals
from . import report_files, reporting
from .environment import environment_of
from .incidents import IncidentLog, notify_daemon

STACKS_PATIENCE_S = 2.0


class Responder:
    def __init__(
        self, job: Job, journals: Journals, sources: Sequence[object], log: IncidentLog, notify: Path | None
    ) -> None:
        self.unwritten = 0  # reports
        self._job = job
        self._journals = journals
        self._sources = sources
        self._log = log
        self._notify = notify
        self._latest: tuple[Report, Path] | None = None
        self._unannounced: list[Path] = []

    def hooks(self, name: str) -> list[Callable[..., Any]]:
        """The sources' optional methods of that name."""
        return [hook for source in self._sources if (hook := getattr(source, name, None))]

    def is_ours(self, hang: Hang) -> bool:
        """False if another host's watcher is to report it."""
        return all(reports(hang) for reports in self.hooks("reports"))

    def report(self, hang: Hang, over: bool) -> None:
        if self._job.owned and self.is_ours(hang):
            try:
                with self._summary_if_late(hang):
                    spared = reporting.only_in_collectives(hang)
                    report = reporting.complete(hang, self._job, self._journals, over, spared)
            except Exception as error:  # the verdict is worth more than the stacks
                report = reporting.sighting(hang, self._job, self._journals)
                report.notes.append(f"there are no stacks, because of an internal error: {error!r}.")
            self._publish(report)
            return
        report = reporting.sighting(hang, self._job, self._journals)
        report.notes.append("another watcher writes this incident's report, with the stacks.")
        pids = {pid for journal in self._journals for pid in (journal.pid, journal.status["pid"])}
        self._log.add_sighting(report, self._job.uid, {report.job.pid, *pids})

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
        # The ranks' source fails every survivor's wait itself.
        if serial and victim and spans_processes and all(node.kind != "collective" for node in hang.reached):
            with reporting.quoting(self._job, self._journals, self._job.process):
                summary = explain(hang)[0]
            for journal in self._journals:
                if journal.pid == victim.pid and journal.alive:
                    journal.reader.fail_wait(serial, summary)

    def act(self, hang: Hang) -> None:
        for act in self.hooks("act"):
            act(hang)

    def before_kill(self, hang: Hang) -> None:
        lines = [line for before_kill in self.hooks("before_kill") for line in before_kill(hang)]
        for line in lines:
            say(line)
        if lines and self._latest:
            report, path = self._latest
            report.notes += lines
            with contextlib.suppress(OSError):
                report_files.write(report, path, self._job.uid)

    def announce(self) -> None:
        """Comes after the raise, which must not wait for a user's command."""
        while self._unannounced:
            path = self._unannounced.pop(0)
            if command := self._job.settings.on_report:
                reporting.run_on_report(command, path)

    @contextlib.contextmanager
    def _summary_if_late(self, hang: Hang) -> Iterator[None]:
        """py-spy and NVML can take all of their deadlines, and the verdict needs neither."""
        if hang.verdict == "slow":
            yield
            return
        with reporting.quoting(self._job, self._journals, self._job.process):
            summary = explain(hang)[0]
        timer = threading.Timer(STACKS_PATIENCE_S, say, [f"{self._job.name}: {summary} The report awaits its stacks."])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _publish(self, report: Report) -> None:
        self._log.add(report, self._job.uid)
        if self._notify:
            notify_daemon(report, self._notify)
        if path := reporting.publish(report, self._job):
            self._latest = report, path
            self._unannounced.append(path)
        else:
            self.unwritten += 1
