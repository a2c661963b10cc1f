"""The file locks that choose one watcher for a job. The kernel drops them when their holder dies."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import time
from pathlib import Path

CLAIM_SUFFIX = ".claim"  # beside a journal: while it is locked, a daemon waits for the reporter to make way
_ATTEMPTS = 5
_SAFE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def try_lock(path: Path, owner: int | None = None, attempts: int = _ATTEMPTS) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if another watcher has it.

    A file that has to be made is given to `owner`, whose job must be able to open it.
    """
    try:
        descriptor = os.open(path, _SAFE | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        descriptor = open_existing(path)
    else:
        if owner is not None and owner != os.geteuid():
            with contextlib.suppress(OSError):
                os.fchown(descriptor, owner, -1)
    # Jobs take the lock for an instant, to see whether anyone is watching.
    for attempt in range(attempts):
        if attempt:
            time.sleep(0.002)
        if flock(descriptor, fcntl.LOCK_EX):
            return descriptor
    os.close(descriptor)
    return None


def is_locked(path: Path, against: int = fcntl.LOCK_SH) -> bool:
    try:
        descriptor = open_existing(path)
    except OSError:
        return False
    try:
        return not flock(descriptor, against)
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if another thread has just forked
        os.close(descriptor)


def flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def open_existing(path: Path) -> int:
    if stat.S_IFMT(path.lstat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise PermissionError(f"{path.name} is a link or a special file")
    return os.open(path, _SAFE)
