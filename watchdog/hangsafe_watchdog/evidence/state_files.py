"""The files through which a job's one watcher tells the others what it has found.

A file is current for as long as its writer holds a lock on it. One that has been left behind lets the next watcher
carry on with the same incidents.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from hangsafe._diagnosis.published import Published

from .journals import unlink
from .locks import flock, open_existing

SUFFIX = ".state"
RUN_STATE = f"watcher{SUFFIX}"  # in the folder of a `hangsafe run`
_MOST_BYTES = 1 << 20


class Found(NamedTuple):
    state: Published
    is_current: bool


class StateFiles:
    """One job's. They belong to its user, `uid`, whichever watcher writes them."""

    def __init__(self, uid: int) -> None:
        self._uid = uid
        self._read: dict[Path, tuple[bytes, Published | None]] = {}
        self._held: dict[Path, tuple[bytes, int]] = {}

    def read(self, paths: list[Path]) -> list[Found]:
        earlier, self._read, found = self._read, {}, []
        for path in paths:
            with contextlib.suppress(OSError):
                data, is_current = self._contents(path)
                known = earlier.get(path)
                _, state = self._read[path] = known if known and known[0] == data else (data, Published.decoded(data))
                found += [Found(state, is_current)] if state else []
        return found

    def publish(self, state: Published, paths: list[Path]) -> None:
        """A full disk only means that the other watchers judge for themselves."""
        data = state.encoded()
        for path in self._held.keys() - paths:
            unlink(path)
            os.close(self._held.pop(path)[1])
        for path in paths:
            if path not in self._held or self._held[path][0] != data:
                earlier = self._held.pop(path, None)
                with contextlib.suppress(OSError):
                    self._held[path] = data, self._write(data, path)
                if earlier:
                    os.close(earlier[1])

    def release(self, remove: bool = False) -> None:
        while self._held:
            path, (_, descriptor) = self._held.popitem()
            if remove:
                unlink(path)
            os.close(descriptor)

    def _contents(self, path: Path) -> tuple[bytes, bool]:
        for _ in range(3):
            descriptor = open_existing(path)
            try:
                is_current, status = not flock(descriptor, fcntl.LOCK_SH), os.fstat(descriptor)
                if status.st_uid == self._uid and status.st_nlink == 1:  # else a newer one has just replaced it
                    return os.read(descriptor, min(status.st_size, _MOST_BYTES)), is_current
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                os.close(descriptor)
        raise PermissionError(f"{path.name} is not this job's")

    def _write(self, data: bytes, path: Path) -> int:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
        try:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(data)
            if self._uid != os.geteuid():
                os.fchown(descriptor, self._uid, -1)
            flock(descriptor, fcntl.LOCK_EX)
            os.replace(draft, path)
        except OSError:
            unlink(Path(draft))
            os.close(descriptor)
            raise
        return descriptor


def state_beside(journal: Path) -> Path:
    return Path(f"{journal}{SUFFIX}")
