"""The recent incidents and their counts, for the pages and the metrics."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import re
import secrets
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hangsafe._diagnosis.report import Report

from ..evidence.launchers import MAX_NAME
from ..evidence.locks import is_locked
from ..evidence.run_folder import PREFIX
from . import report_files

KEPT = 100
MAX_SERIES = 1000
LINGER_S = 60.0  # an ended job's counts stay for long enough to be scraped
NOTICE_SUFFIX = ".notice"

_WORD = re.compile(r"[a-z][a-z-]{0,39}")


@dataclass
class Record:
    id: str
    uid: int
    name: str
    pid: int
    verdict: str
    cause: str
    time: str
    summary: str
    packed: bytes
    pids: Collection[int] = ()
    awaits: str = ""  # "notice" or "sighting": the other way in which this same incident may yet be learnt of

    @property
    def report(self) -> Report:
        return report_files.decoded(zlib.decompress(self.packed))


class IncidentLog:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: deque[Record] = deque(maxlen=KEPT)
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._last_seen: dict[str, float] = {}

    def records(self) -> list[Record]:
        with self._lock:
            return list(reversed(self._records))

    def counts(self) -> Counter[tuple[str, str, str]]:
        """By job name, verdict and cause."""
        with self._lock:
            return self._counts.copy()

    def add(self, report: Report, uid: int) -> None:
        """One that this watcher has reported."""
        self._add(_record(report, uid))

    def add_sighting(self, report: Report, uid: int, pids: Collection[int]) -> None:
        """One that another watcher is to report, about a job that has these pids."""
        record = _record(report, uid, pids, awaits="notice")
        if not self._twin_of(record, "sighting"):
            self._add(record)

    def add_notice(self, report: Report, uid: int) -> None:
        """One that another watcher has reported."""
        record = _record(report, uid, [report.job.pid], awaits="sighting")
        if twin := self._twin_of(record, "notice"):
            twin.packed, twin.summary = record.packed, record.summary  # this one has the stacks
        else:
            self._add(record)

    def load(self, directory: Path) -> None:
        """Earlier reports are listed, but not counted again."""
        for path, _ in report_files.saved_in(directory)[-KEPT:]:
            with contextlib.suppress(OSError, ValueError):
                self._records.append(_record(*report_files.read_untrusted(path)))

    def keep_counts_of(self, names: Collection[str]) -> None:
        with self._lock:
            now = time.monotonic()
            for name, seen in list(self._last_seen.items()):
                if name in names:
                    self._last_seen[name] = now
                elif now - seen > LINGER_S:
                    del self._last_seen[name]
                    self._counts = Counter({key: count for key, count in self._counts.items() if key[0] != name})

    def _add(self, record: Record) -> None:
        key = (record.name, record.verdict, record.cause)
        with self._lock:
            self._records.append(record)
            if key in self._counts or len(self._counts) < MAX_SERIES:
                self._counts[key] += 1
                self._last_seen[record.name] = time.monotonic()

    def _twin_of(self, record: Record, awaits: str) -> Record | None:
        for other in self.records():
            alike = (other.uid, other.verdict, other.cause) == (record.uid, record.verdict, record.cause)
            if other.awaits == awaits and alike and not set(other.pids).isdisjoint(record.pids):
                other.awaits = ""
                return other
        return None


def _record(report: Report, uid: int, pids: Collection[int] = (), awaits: str = "") -> Record:
    verdict, cause = (word if _WORD.fullmatch(word) else "unknown" for word in (report.verdict, report.cause.kind))
    return Record(
        id=secrets.token_hex(6),
        uid=uid,
        name=report.job.name[:MAX_NAME],
        pid=report.job.pid,
        verdict=verdict,
        cause=cause,
        time=report.time[:40],
        summary=report.summary[:1000],
        packed=zlib.compress(report_files.encoded(report)),
        pids=pids,
        awaits=awaits,
    )


def notify_daemon(report: Report, journal_dir: Path) -> None:
    """Leaves a copy for the host's daemon, if there is one: a job can hang, be reported and end between its looks."""
    folders = itertools.chain([journal_dir], journal_dir.parents)
    directory = next(folder for folder in folders if not folder.name.startswith(PREFIX))
    if is_locked(directory, against=fcntl.LOCK_EX):
        with contextlib.suppress(OSError):
            report_files.write(report, directory / f"{secrets.token_hex(8)}{NOTICE_SUFFIX}", os.geteuid())
