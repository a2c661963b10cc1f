"""A job's journal files, from their appearance to their removal."""

from __future__ import annotations

import contextlib
import glob
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hangsafe import _native

from .console import say
from .procfs import Process, own_pid_namespace

if TYPE_CHECKING:
    from hangsafe._native import Snapshot

# How long the journal of a process that died without exiting is kept, for its peers' waits and for a scrape to see.
KEEP_DEAD_S = 60.0


class Journal:
    """Raises OSError or ValueError, here or on `refresh`, if the file cannot be read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.reader = _native.Reader(path)
        self.status = self.reader.status()
        self._last_alive = time.monotonic()
        self._incidents_read = 0
        same_namespace = self.status["pid_namespace"] == own_pid_namespace()
        # In another PID namespace its pid names some other process here.
        self.process = Process(self.status["pid"], self.status["start_ticks"]) if same_namespace else None

    @property
    def alive(self) -> bool:
        return self.status["alive"] and not self.status["exited"]

    @property
    def oldest_wait(self) -> float:
        return max(self.status["oldest_waits"].values(), default=0.0) if self.alive else 0.0

    @property
    def spent(self) -> bool:
        dead_for = time.monotonic() - self._last_alive
        return not self.status["alive"] and (self.status["exited"] or dead_for > KEEP_DEAD_S)

    def refresh(self) -> None:
        self.status = self.reader.status()
        if self.status["alive"]:
            self._last_alive = time.monotonic()

    def snapshot(self) -> Snapshot:
        return self.reader.snapshot(self.process.pid if self.process and self.alive else None)

    def frozen_incidents(self, remove: bool) -> Iterator[Snapshot]:
        """Those not yet read. Each file is removed only once the caller has dealt with it: an exiting job waits."""
        latest = self.status["incidents"]
        if latest == self._incidents_read:
            return
        numbered = {path.name.rpartition("-")[2]: path for path in _beside(self.path, ".incident-*")}
        unread = range(self._incidents_read + 1, latest + 1)
        self._incidents_read = latest
        for number in sorted(int(text) for text in numbered if text.isdecimal() and int(text) in unread):
            path = numbered[str(number)]
            try:
                snapshot = _native.read_journal(path)
            except (OSError, ValueError) as error:
                say(f"cannot read the incident {path}: {error}")
            else:
                yield snapshot
            if remove:
                _unlink(path)


class Journals:
    """The journals of one job."""

    def __init__(self) -> None:
        self._open: dict[Path, Journal] = {}
        self._skipped: set[Path] = set()

    def __iter__(self) -> Iterator[Journal]:
        return iter(list(self._open.values()))

    def refresh(self, paths: Iterable[Path]) -> None:
        present = set(paths)
        self._skipped &= present
        for path in sorted((present | self._open.keys()) - self._skipped):
            try:
                if path in self._open:
                    self._open[path].refresh()
                else:
                    self._open[path] = Journal(path)
            except FileNotFoundError:
                pass
            except (OSError, ValueError) as error:
                self.drop(path, error)

    def drop(self, path: Path, error: Exception | None = None) -> None:
        if error:
            say(f"cannot read the journal {path}, so its process is not watched: {error}")
        self._skipped.add(path)
        if journal := self._open.pop(path, None):
            journal.reader.close()

    def retire_spent(self, remove: bool) -> None:
        for journal in self:
            if journal.spent:
                self.drop(journal.path)
                if remove:
                    remove_journal(journal.path)


def is_alive(path: Path) -> bool:
    try:
        with contextlib.closing(_native.Reader(path)) as reader:
            return reader.status()["alive"]
    except (OSError, ValueError):
        return False


def remove_journal(path: Path) -> None:
    for each in [*_beside(path, ".*"), path]:
        _unlink(each)


def _beside(path: Path, suffix: str) -> list[Path]:
    return list(path.parent.glob(glob.escape(path.name) + suffix))


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
