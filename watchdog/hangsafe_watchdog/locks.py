"""The file locks that choose one watcher for a job. The kernel drops them when their holder dies."""

from __future__ import annotations

import fcntl
import os
import time
from pathlib import Path

_ATTEMPTS = 5


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if another watcher has it."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    # Jobs take the lock for an instant, to see whether anyone is watching.
    for _ in range(_ATTEMPTS):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.002)
        else:
            return descriptor
    os.close(descriptor)
    return None
