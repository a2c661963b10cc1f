"""A job's journal files, from their appearance to their removal."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from hangsafe import _native
from hangsafe._diagnosis.inside import stacks_from
from hangsafe._diagnosis.report import Stack
from hangsafe._diagnosis.timeline import graph_of, waits_in

from ..console import say
from .owners import identify, outer_thread_ids
from .procfs import pid_namespace

if TYPE_CHECKING:
    from hangsafe._native import Snapshot, Status

# How long the journal of a process that died without exiting is kept, for its peers' waits and for a scrape to see.
KEEP_DEAD_S = 60.0
ROOM_FOR_JOURNALS = 4 << 20  # of which a job may take a quarter
# The watchdog thread beats whatever the job is doing, so a silence means that the whole process is not running.
_SILENCE_WORTH_A_CHECK_S = 0.2
_SILENCE_OF_A_STOP_S = 5.0


def age(status: Status, time: Literal["oldest_work_ns", "last_step_ns"]) -> float:
    """In seconds, or 0 if there is no such time."""
    return max(status["now_ns"] - status[time], 0) / 1e9 if status[time] else 0.0


class Journal:
    """Raises OSError or ValueError, here or on `refresh`, if the file cannot be read."""

    def __init__(self, path: Path, trusted: bool = True) -> None:
        self.path = path
        self._inode = path.lstat().st_ino
        self.reader = _native.Reader(path)
        self.status = self.reader.status()
        self._last_alive = time.monotonic()
        self.lived_until_ns = self.status["heartbeat_ns"]
        self._incidents_read = 0
        self._last_moved_ns = 0
        self.is_open = True
        self.contained = self.status["pid_namespace"] != pid_namespace()
        self.process = identify(self.status, None if trusted or not self.alive else self._inode)
        if not trusted and not self.alive and self.process and self.process.now():
            self.process = None  # nothing ties a living process to a journal that has no owner
        self.pid = self.process.pid if self.process else 0  # as this watcher sees it
        self.state = self._state()

    @property
    def label(self) -> str:
        """Its pid, with the namespace where that pid would name some other process here."""
        return str(self.pid or f"{self.status['pid']}@{self.status['pid_namespace']}")

    @property
    def alive(self) -> bool:
        return self.status["alive"] and not self.status["exited"]

    @property
    def oldest_wait(self) -> float:
        """Or piece of work."""
        return max([*self.status["oldest_waits"].values(), age(self.status, "oldest_work_ns")]) if self.alive else 0.0

    @property
    def spent(self) -> bool:
        dead_for = time.monotonic() - self._last_alive
        return not self.status["alive"] and (self.status["exited"] or dead_for > KEEP_DEAD_S)

    @property
    def replaced(self) -> bool:
        """A process that execs another Python makes a new journal of the same name."""
        try:
            return not self.status["alive"] and self.path.lstat().st_ino != self._inode
        except OSError:
            return False

    def refresh(self) -> None:
        if not self.is_open:
            return
        was_alive, self.status = self.status["alive"], self.reader.status()
        self.status["alive"] &= was_alive  # whoever locks a dead process's journal is not that process
        if self.status["alive"]:
            self._last_alive = time.monotonic()
            self.lived_until_ns = self.status["now_ns"]
        self.state = self._state()

    def close(self) -> None:
        self.reader.close()
        self.is_open = False

    def _state(self) -> str:
        if not self.alive:
            replaced = not self.status["exited"] and self.process and self.process.now()  # by exec
            return "exited" if self.status["exited"] or replaced else "killed"
        silence = (self.status["now_ns"] - self.status["heartbeat_ns"]) / 1e9
        if self.process is None:
            return "stopped" if self.status["heartbeat_ns"] and silence > _SILENCE_OF_A_STOP_S else "running"
        now = silence > _SILENCE_WORTH_A_CHECK_S and self.process.now()
        return "stopped" if now and now.state in "Tt" else "running"

    def snapshot(self) -> Snapshot:
        snapshot = self.reader.snapshot()
        if self.process is None:
            self._borrow_activity(snapshot)
        return self._with_outer_ids(snapshot)

    def _borrow_activity(self, snapshot: Snapshot) -> None:
        """/proc cannot show this process's progress, but its own watchdog thread has judged it."""
        waits = [wait for node in snapshot["nodes"] if not node.get("idle") and (wait := node.get("wait"))]
        if self.state == "running" and any(wait["quiet_for"] < 1 < wait["seconds"] for wait in waits):
            self._last_moved_ns = snapshot["now_ns"]
        for node in snapshot["nodes"]:
            node["activity"] = self._last_moved_ns

    def _with_outer_ids(self, snapshot: Snapshot) -> Snapshot:
        snapshot["pid"] = self.pid
        if self.contained:
            outer = outer_thread_ids(self.pid)
            for node in snapshot["nodes"]:
                node["tid"] = outer.get(node.get("tid", 0), 0)
            for stack in snapshot["stacks"]:
                stack["tid"] = outer.get(stack["tid"], 0)
        return snapshot

    def stacks(self) -> list[Stack]:
        """As the process's own watchdog thread takes them. Empty if it does not answer."""
        try:
            taken = (self.state == "running" and self.status["heartbeat_ns"] and self.reader.stacks(1.0)) or []
        except (OSError, ValueError):
            return []
        outer = outer_thread_ids(self.pid) if self.contained else {}
        for stack in taken:
            stack["tid"] = outer.get(stack["tid"], stack["tid"])
        return stacks_from(self.pid, taken)

    def frozen_incidents(self) -> Iterator[tuple[Path, Snapshot | None]]:
        """Those not yet read. Remove each file only once it has been reported: an exiting job waits for that."""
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
            except FileNotFoundError:
                pass  # another watcher has reported it
            except (OSError, ValueError) as error:
                say(f"cannot read the incident {shown(path, error)}")
                yield path, None
            else:
                yield path, self._with_outer_ids(snapshot) if snapshot["uid"] == self.status["uid"] else None


class Journals:
    """The journals of one job."""

    def __init__(self, trusted: bool = True) -> None:
        self._trusted = trusted
        self._open: dict[Path, Journal] = {}
        self._skipped: set[Path] = set()

    def __iter__(self) -> Iterator[Journal]:
        return iter(list(self._open.values()))

    def refresh(self, paths: Iterable[Path]) -> None:
        present = set(paths)
        self._skipped &= present
        for path in [*self._open, *sorted(present.difference(self._open, self._skipped))]:
            try:
                if journal := self._open.get(path):
                    journal.refresh()
                if journal is None or journal.replaced:
                    self._open[path] = Journal(path, self._trusted)
            except FileNotFoundError:
                pass
            except (OSError, ValueError) as error:
                self.drop(path, error)

    def drop(self, path: Path, error: Exception | None = None) -> None:
        if error:
            say(f"a process is not watched, because its journal cannot be read: {shown(path, error)}")
        self._skipped.add(path)
        if journal := self._open.pop(path, None):
            journal.close()

    def retire_spent(self, remove: bool) -> None:
        for journal in self:
            # A job may have workers by the thousand, so theirs are removed at once, and only their status is kept.
            is_dead_worker = journal.status["role"] == "worker" and not journal.status["alive"]
            if remove and is_dead_worker and journal.is_open and not journal.replaced:
                journal.close()
                remove_journal(journal.path)
            if journal.spent and not journal.replaced:
                self.drop(journal.path)
                if remove:
                    remove_journal(journal.path)


def is_alive(path: Path) -> bool:
    try:
        with contextlib.closing(_native.Reader(path)) as reader:
            return reader.status()["alive"]
    except (OSError, ValueError):
        return False


def has_room(folder: Path) -> bool:
    """The folder need not exist yet."""
    usage = shutil.disk_usage(next(path for path in [folder, *folder.parents] if os.path.exists(path)))
    return usage.free >= ROOM_FOR_JOURNALS or not usage.total  # a tmpfs with no limit gives no size


def has_owner(path: Path) -> bool:
    """Whether a process lives behind a journal of any version. Anything but a plain file raises OSError."""
    if not stat.S_ISREG(path.lstat().st_mode):
        raise OSError(f"{path.name} is not a plain file")
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
        except (BlockingIOError, PermissionError):
            return True
    return False


def script_in(journal: Journal) -> list[str]:
    """Stands in for the command of a process that has ended or cannot be seen. It uses up the handle's incidents."""
    snapshots = [journal.reader.snapshot(), *(each for _, each in journal.frozen_incidents() if each)]
    sites = [site for snapshot in snapshots for each in waits_in(graph_of(snapshot)) if (site := each.node.site)]
    return [site.file for site in sites if site.is_users][:1]


def remove_journal(path: Path) -> None:
    for each in [*_beside(path, ".*"), path]:
        unlink(each)


def shown(path: Path, error: Exception) -> str:
    """The daemon reaches a folder through its descriptor, which is no name to show."""
    name = os.path.join(os.path.realpath(path.parent), path.name)
    text = str(error).replace(str(path), name)
    return text if name in text else f"{name}: {text}"


def _beside(path: Path, suffix: str) -> list[Path]:
    return list(path.parent.glob(glob.escape(path.name) + suffix))


def unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
