"""The folder that `hangsafe run` gives its job for journals.

Every journal in it belongs to that job, even one whose process came and went between two looks. The folder's lock
tells the job, and any other watcher, that someone is reporting. With one `hangsafe run` for each rank, the ranks of a
host share a folder, and the lock passes on when its holder ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from ..console import UserError, say
from .journals import KEEP_DEAD_S, ROOM_FOR_JOURNALS, has_room, is_alive, remove_journal, unlink
from .locks import flock, is_locked, try_lock

PREFIX = "run-"
SHARED_PREFIX = f"{PREFIX}ranks-"
LOCK_NAME = "watcher.lock"
_DOOMED_SUFFIX = ".doomed"


class RunFolder:
    """Watchers with the same `key` share it."""

    def __init__(self, journal_dir: str, key: str | None = None) -> None:
        self.shared = key is not None
        try:
            self.path, self._membership = _join(Path(journal_dir), key)
        except OSError as error:
            try:
                self.path, self._membership = _enter(Path(tempfile.mkdtemp(prefix="hangsafe-")))
            except OSError:
                raise UserError(f"cannot keep journals in {journal_dir}: {error}. Set HANGSAFE_JOURNAL_DIR.") from None
            say(f"cannot keep journals in {journal_dir}, so they go to {self.path}: {error}")
        self.lock_path = self.path / LOCK_NAME
        self._lock: int | None = None
        self.lead()

    def lead(self) -> bool:
        """Takes the lock if it is free. Returns whether this watcher is the one to report."""
        if self._lock is None:
            try:
                self._lock = try_lock(self.lock_path)
            except OSError:  # the disk is full, so no journal will be there either
                return not self.shared
        return self._lock is not None

    def journal_paths(self) -> list[Path]:
        return _journals_in(self.path)

    def doom(self, pids: Iterable[int]) -> None:
        """Asks the watchers whose processes these are to end their jobs."""
        for pid in pids:
            with contextlib.suppress(OSError):
                (self.path / f"{pid}{_DOOMED_SUFFIX}").touch()

    def doomed_pids(self) -> set[int]:
        return {int(path.stem) for path in self.path.glob(f"*{_DOOMED_SUFFIX}") if path.stem.isdecimal()}

    def remove_dead_journals(self) -> None:
        _remove_dead_journals(self.path)

    def close(self) -> None:
        """Processes that outlive the job keep their journals, and from now on start their own reporters."""
        # To the other ranks' watchers, a dead rank's journal is evidence.
        if flock(self._membership, fcntl.LOCK_EX) or not self.shared:
            _remove(self.path, self.path)
        os.close(self._membership)
        if self._lock is not None:
            os.close(self._lock)


def remove_if_abandoned(folder: Path, name: Path) -> None:
    """The folder of a watcher that was killed. It is reached as `folder`, and its parent lists it as `name`."""
    with contextlib.suppress(OSError):
        old = time.time() - folder.stat().st_mtime > KEEP_DEAD_S
        if old and os.path.lexists(folder / LOCK_NAME) and not is_locked(folder / LOCK_NAME):
            _remove(folder, name)


def _join(parent: Path, key: str | None) -> tuple[Path, int]:
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_ours(parent, 0):
        raise PermissionError("it is a link, or belongs to another user")
    for folder in parent.glob(f"{PREFIX}*"):
        if _is_ours(folder):
            remove_if_abandoned(folder, folder)
    # A job with no journal can be neither reported nor killed at its deadlock. Ranks must agree on one folder, though.
    if key is None and not has_room(parent):
        raise OSError(f"it has under {ROOM_FOR_JOURNALS >> 20} MB free")
    if key is None:
        return _enter(Path(tempfile.mkdtemp(prefix=f"{PREFIX}{os.getpid()}-", dir=parent)))
    folder = parent / f"{SHARED_PREFIX}{os.geteuid()}-{key}"
    for _ in range(100):  # the last of the earlier members may be removing it
        with contextlib.suppress(FileNotFoundError, BlockingIOError):
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.lstat().st_uid != os.geteuid():
                raise PermissionError(f"{folder} belongs to another user")
            return _enter(folder)
        time.sleep(0.01)
    raise TimeoutError(f"{folder} is locked")


def _enter(folder: Path) -> tuple[Path, int]:
    """Each member holds a shared lock on the folder itself."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if not flock(descriptor, fcntl.LOCK_SH) or os.fstat(descriptor).st_nlink == 0:
        os.close(descriptor)
        raise BlockingIOError
    return folder, descriptor


def _is_ours(folder: Path, *other_owners: int) -> bool:
    try:
        status = folder.lstat()
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid in (os.geteuid(), *other_owners)


def _journals_in(folder: Path) -> list[Path]:
    return list(folder.glob("*.journal"))


def _remove_dead_journals(folder: Path) -> None:
    for path in _journals_in(folder):
        if not is_alive(path):
            remove_journal(path)


def _remove(folder: Path, name: Path) -> None:
    _remove_dead_journals(folder)
    if _journals_in(folder):
        return
    with contextlib.suppress(OSError):
        for path in list(folder.iterdir()):
            unlink(path)
        name.rmdir()
