"""The one watcher. `run`, the daemon, `top` and the reporter differ only in the jobs that they give it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from hangsafe._base.settings import Settings

from ..evidence.collector import Collector
from ..evidence.jobs import Job
from ..judge.job_watch import JobStatus, JobWatch
from .incidents import IncidentLog, Outbox
from .responder import Responder

__all__ = ["JobStatus", "Watcher"]

# A host-wide watcher looks less often as jobs grow many or costly, to stay within this share of a core.
CPU_BUDGET = 0.006
LONGEST_PAUSE_S = 1.75  # with one interval more, the most that the judge counts between two looks
_RESPONDERS = 4


@dataclass
class _Slot:
    watch: JobWatch
    status: JobStatus
    due: float = 0.0
    response: Future[None] | None = None


class Watcher:
    """`notify` is a journal directory whose daemon is to hear of each report. The daemon gives an `archive`.

    A `paced` watcher keeps within CPU_BUDGET. It reports and ends jobs on other threads, so that no job holds up
    the rest.
    """

    def __init__(
        self, settings: Settings, notify: Path | None = None, paced: bool = False, archive: Path | None = None
    ) -> None:
        self.interval = min(max(settings.stall_after / 10, 0.05), 0.25)
        self.statuses: list[JobStatus] = []
        self.incidents = IncidentLog(archive)
        self.looked_at = time.monotonic()
        self.errors = 0
        self.unreadable_journals = 0
        self.doomed_pids: set[int] = set()  # those involved in the hangs that the last look said to end jobs for
        self._outbox = Outbox(notify) if notify else None
        self._slots: dict[Job, _Slot] = {}
        self._pool = ThreadPoolExecutor(_RESPONDERS, "responder") if paced else None

    def look(self, jobs: Iterable[Job]) -> list[Job]:
        """Call every `interval` seconds. Returns the jobs for the caller to end, which is none if `paced`."""
        earlier, self._slots = self._slots, {job: self._slots.get(job) or self._new_slot(job) for job in jobs}
        for job in earlier.keys() - self._slots.keys():
            slot = earlier[job]
            if slot.response:
                slot.response.add_done_callback(lambda _, watch=slot.watch: watch.close())  # type: ignore[misc]
            else:
                slot.watch.close()
        doomed = []
        self.doomed_pids = set()
        now = time.monotonic()
        for job, slot in self._slots.items():
            if self._pool:
                if slot.response or slot.due <= now or job.changed:
                    self._look_paced(slot, self._pool)
                continue
            slot.watch.look()
            slot.watch.respond()
            self._update(slot)
            if slot.watch.doomed:
                doomed.append(job)
                self.doomed_pids |= slot.watch.doomed
        # Another watcher may have published several of these as one job.
        statuses = sorted((slot.status for slot in self._slots.values()), key=lambda status: len(status.processes))
        self.statuses = list({(status.uid, status.id): status for status in statuses}.values())
        self.incidents.follow(self.statuses)
        self.looked_at = time.monotonic()
        return doomed

    def close(self) -> None:
        """Lets the reports that have been begun be finished."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _new_slot(self, job: Job) -> _Slot:
        collector = Collector(job)
        watch = JobWatch(job, collector, Responder(job, collector, self.incidents, self._outbox))
        return _Slot(watch, watch.status())

    def _look_paced(self, slot: _Slot, pool: ThreadPoolExecutor) -> None:
        watch = slot.watch
        if slot.response and not slot.response.done():
            return
        slot.response, watch.job.changed = None, False
        began = time.thread_time()
        watch.look()
        if watch.actions:
            slot.response = pool.submit(_respond, watch, lambda: self._update(slot))
            return
        self._update(slot)
        pause = (time.thread_time() - began) * len(self._slots) / CPU_BUDGET
        slot.due = time.monotonic() + (0 if watch.urgent else min(pause, LONGEST_PAUSE_S))

    def _update(self, slot: _Slot) -> None:
        slot.status = slot.watch.status()
        self.errors += slot.watch.errors
        slot.watch.errors = 0


def _respond(watch: JobWatch, reported: Callable[[], None]) -> None:
    watch.respond()
    reported()
    if watch.doomed:
        job = watch.job
        (job.part_with(watch.doomed) if job.ranks else job).end()
