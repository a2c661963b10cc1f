"""The folder that `hangsafe run` gives its job for journals.

Every journal in it belongs to that job, even one whose process came and went between two looks. The folder's lock
tells the job, and any other watcher, that someone is reporting.
"""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
import time
from pathlib import Path

from .console import UserError, say
from .journals import KEEP_DEAD_S, is_alive, remove_journal
from .locks import try_lock

PREFIX = "run-"
LOCK_NAME = "watcher.lock"


class RunFolder:
    def __init__(self, journal_dir: str) -> None:
        try:
            self.path = _make_in(Path(journal_dir))
        except OSError as error:
            try:
                self.path = Path(tempfile.mkdtemp(prefix="hangsafe-"))
            except OSError:
                raise UserError(f"cannot keep journals in {journal_dir}: {error}. Set HANGSAFE_JOURNAL_DIR.") from None
            say(f"cannot keep journals in {journal_dir}, so they go to {self.path}: {error}")
        self.lock_path = self.path / LOCK_NAME
        self._lock = try_lock(self.lock_path)

    def journal_paths(self) -> list[Path]:
        return _journals_in(self.path)

    def remove_dead_journals(self) -> None:
        _remove_dead_journals(self.path)

    def close(self) -> None:
        """Processes that outlive the job keep their journals, and from now on start their own reporters."""
        _remove(self.path)
        if self._lock is not None:
            os.close(self._lock)


def _make_in(parent: Path) -> Path:
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = parent.lstat()
    if status.st_uid not in (os.geteuid(), 0) or not stat.S_ISDIR(status.st_mode):
        raise PermissionError("it is a link, or belongs to another user")
    _remove_abandoned(parent)
    return Path(tempfile.mkdtemp(prefix=f"{PREFIX}{os.getpid()}-", dir=parent))


def _remove_abandoned(parent: Path) -> None:
    """The folders of watchers that were killed."""
    for folder in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            status = folder.lstat()
            ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
            old = time.time() - status.st_mtime > KEEP_DEAD_S
            if ours and old and (folder / LOCK_NAME).exists() and (lock := try_lock(folder / LOCK_NAME)):
                _remove(folder)
                os.close(lock)


def _journals_in(folder: Path) -> list[Path]:
    return list(folder.glob("*.journal"))


def _remove_dead_journals(folder: Path) -> None:
    for path in _journals_in(folder):
        if not is_alive(path):
            remove_journal(path)


def _remove(folder: Path) -> None:
    _remove_dead_journals(folder)
    if _journals_in(folder):
        return
    with contextlib.suppress(OSError):
        (folder / LOCK_NAME).unlink()
        folder.rmdir()
