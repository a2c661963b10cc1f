"""The incidents that the pages list and the metrics count. The daemon's outlast it, on disk."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import itertools
import json
import math
import os
import secrets
import threading
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from hangsafe._diagnosis.decoding import decode
from hangsafe._diagnosis.published import Incident, word
from hangsafe._diagnosis.report import Report

from ..evidence.launchers import LABELS, MAX_NAME
from ..evidence.locks import is_locked
from ..evidence.run_folder import PREFIX
from ..judge.job_watch import JobStatus
from . import report_files

KEPT_IN_MEMORY = 100
MAX_SERIES = 1000
LINGER_S = 900.0  # for which an ended job's counts stay: longer than the alert HangsafeDeadlockEnded looks back
NOTICE_SUFFIX = ".notice"
COPIES = "copies"  # the folder, inside the daemon's own, for the reports that other watchers wrote

_INDEX = ".index"
_INDEX_VERSION = 1


@dataclass
class Record:
    incident: Incident
    job_id: str
    name: str
    time: str  # as in the report
    at: float  # when it was logged, by time.time()
    labels: dict[str, str] = field(default_factory=dict)
    uid: int = 0
    file: str = ""  # the report's, relative to the log's folder; empty if it is in memory
    is_whole: bool = True  # else another host has the report with the stacks


@dataclass
class Count:
    name: str
    verdict: str
    cause: str
    count: int = 0
    seen_at: float = 0.0  # when its job last was, by time.time()


@dataclass
class _Index:
    """Saves reading every report at a start, and holds what reports do not: how each ended, and the counts."""

    version: int = _INDEX_VERSION
    records: list[Record] = field(default_factory=list)
    counts: list[Count] = field(default_factory=list)


class IncidentLog:
    """Any thread may use it. With a `folder`, it takes up the reports there and keeps its own there too."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._records: dict[tuple[int, str], Record] = {}  # by owner and id, oldest first
        self._packed: dict[tuple[int, str], bytes] = {}
        self._counts: dict[tuple[str, str, str], Count] = {}
        self._saved_at = time.time()
        if folder:
            self._load(folder)

    def records(self) -> list[Record]:
        """The open ones first, and then the newest."""
        with self._lock:
            return sorted(self._records.values(), key=lambda record: (record.incident.state != "open", -record.at))

    def counts(self) -> list[Count]:
        with self._lock:
            return list(self._counts.values())

    def report_of(self, record: Record) -> Report | None:
        if packed := self._packed.get((record.uid, record.incident.id)):
            return report_files.decoded(zlib.decompress(packed))
        with contextlib.suppress(OSError, ValueError):
            report, uid = report_files.read_untrusted((self._folder or Path()) / record.file)
            return report if uid == record.uid else None
        return None

    def add(self, report: Report, uid: int, path: Path | None = None, state: str = "ended") -> None:
        """`path` is where this watcher has written it. One that is here already is not added again."""
        record = _record(report, uid, secrets.token_hex(6))
        record.incident.state = state
        key = uid, record.incident.id
        with self._lock:
            if key in self._records:
                return
            if self._folder:
                with contextlib.suppress(OSError):
                    if path is None or path.parent != self._folder:
                        path = report_files.save(report, self._folder / COPIES, uid)
                    record.file = str(path.relative_to(self._folder))
            if not record.file:
                self._packed[key] = zlib.compress(report_files.encoded(report))
            self._records[key] = record
            self._forget_what_is_gone()
            series = record.name, record.incident.verdict, record.incident.cause
            if series in self._counts or len(self._counts) < MAX_SERIES:
                count = self._counts.setdefault(series, Count(*series))
                count.count, count.seen_at = count.count + 1, record.at
            self._save()

    def follow(self, jobs: list[JobStatus]) -> None:
        """Takes each incident's state from its job. One whose job has gone has ended with it."""
        states = {(job.uid, each.id): each.state for job in jobs for each in job.incidents}
        names, now, changed = {job.name for job in jobs}, time.time(), False
        seen_at = {job.id: job.at for job in jobs}  # which stands still while a job's report is given out
        with self._lock:
            for key, record in self._records.items():
                before = record.incident.state
                is_gone = before == "open" and record.at <= seen_at.get(record.job_id, math.inf)
                record.incident.state = states.get(key, "ended" if is_gone else before)
                changed |= record.incident.state != before
            for series, count in list(self._counts.items()):
                if count.name in names:
                    count.seen_at = now
                elif now - count.seen_at > LINGER_S:
                    del self._counts[series]
            if changed or (self._counts and now - self._saved_at > LINGER_S / 5):
                self._save()

    def _forget_what_is_gone(self) -> None:
        for key in list(self._packed)[:-KEPT_IN_MEMORY]:
            del self._packed[key], self._records[key]
        if self._folder:
            files = {"", *(name for name, _, _ in _saved_in(self._folder))}
            self._records = {key: record for key, record in self._records.items() if record.file in files}

    def _save(self) -> None:
        self._saved_at = time.time()
        if self._folder:
            index = _Index(records=[each for each in self._records.values() if each.file], counts=self.counts())
            with contextlib.suppress(OSError):  # the reports themselves say so, if the disk is full
                report_files.write(json.dumps(dataclasses.asdict(index)).encode(), self._folder / _INDEX, os.geteuid())

    def _load(self, folder: Path) -> None:
        index = _Index()
        with contextlib.suppress(OSError, ValueError, RecursionError):
            data, uid = report_files.read_plain_file(folder / _INDEX, 256 << 20)
            if uid == os.geteuid() and (found := decode(_Index, json.loads(data), "index")).version == _INDEX_VERSION:
                index = found
        self._counts = {(each.name, each.verdict, each.cause): each for each in index.counts}
        known, records = {record.file: record for record in index.records}, []
        for name, path, uid in _saved_in(folder):
            with contextlib.suppress(OSError, ValueError):
                if (record := known.get(name)) is None or record.uid != uid:
                    stand_in = hashlib.sha256(os.fsencode(name)).hexdigest()[:12]
                    record = _record(*report_files.read_untrusted(path), stand_in)
                    record.file, record.at = name, path.lstat().st_mtime
                records.append(record)
        self._records = {(each.uid, each.incident.id): each for each in sorted(records, key=lambda each: each.at)}


def _saved_in(folder: Path) -> list[tuple[str, Path, int]]:
    found = [*report_files.saved_in(folder), *report_files.saved_in(folder / COPIES)]
    return [(str(each.path.relative_to(folder)), each.path, each.uid) for each in found]


def _record(report: Report, uid: int, stand_in: str) -> Record:
    """`stand_in` is the id for a report from before reports had one."""
    incident = Incident(report.id or stand_in, report.verdict, report.cause.kind, "ended")
    incident.take_words_from(report)
    labels = {name: text[:MAX_NAME] for name, text in report.job.labels.items() if name in LABELS}
    job_id = report.job.id and word(report.job.id)
    name, is_whole = report.job.name[:MAX_NAME], not report.written_on
    return Record(incident, job_id, name, report.time[:40], time.time(), labels, uid, is_whole=is_whole)


class Outbox:
    """Copies of reports for the host's daemon. They wait here while there is none, since one may yet start."""

    def __init__(self, journal_dir: Path) -> None:
        folders = itertools.chain([journal_dir], journal_dir.parents)
        self._folder = next(folder for folder in folders if not folder.name.startswith(PREFIX))
        self._waiting: list[bytes] = []

    def put(self, report: Report) -> None:
        self._waiting = [*self._waiting[1 - KEPT_IN_MEMORY :], zlib.compress(report_files.encoded(report))]

    def deliver(self) -> None:
        with contextlib.suppress(OSError):
            while self._waiting and is_locked(self._folder, against=fcntl.LOCK_EX):
                path = self._folder / f"{time.time_ns()}-{secrets.token_hex(4)}{NOTICE_SUFFIX}"
                report_files.write(zlib.decompress(self._waiting[0]), path, os.geteuid())
                del self._waiting[0]
