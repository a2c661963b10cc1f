"""Journal directories, as a daemon that may be root sees them.

Each is held by a descriptor and reached only through it, so that swapping it for a link later changes nothing.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from ..console import say
from .locks import flock
from .run_folder import PREFIX

MAX_ENTRIES = 20_000
MAX_FOLDERS = 2000
_MAX_DEPTH = 4  # `hangsafe run` inside `hangsafe run`
_CLOCK_GRAIN_NS = 50_000_000  # a change this soon after a listing may leave the folder's time as it was
_FIND_EVERY_S = 1.0


class Folder:
    """Raises OSError for a link, and for a folder that is not `owner`'s."""

    def __init__(self, path: Path, owner: int | None, parent: Folder | None = None) -> None:
        self._descriptor = -1
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        self.uid = os.fstat(self._descriptor).st_uid
        if owner is not None and self.uid != owner:
            raise PermissionError(0, "it belongs to another user")
        self.name = path.name
        self.parent = parent
        self.path = Path(f"/proc/self/fd/{self._descriptor}")
        self.names: set[str] = set()
        self.gone = False
        self._depth: int = parent._depth + 1 if parent else 0
        self._children: dict[str, Folder] = {}
        self._listed_ns: int | None = None

    def __del__(self) -> None:
        # Not sooner: while a job has paths in it, the number must not come to mean another folder.
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def claim(self) -> None:
        """Says that a daemon is here, which wants to hear of other watchers' reports."""
        with contextlib.suppress(OSError):
            flock(self._descriptor, fcntl.LOCK_SH)

    def admits(self, uid: int) -> bool:
        """Whether a file of this user's belongs here. Root's folder may be one that users share."""
        return self.uid in (uid, 0) and os.geteuid() in (uid, 0)

    def walk(self) -> Iterator[Folder]:
        yield self
        for child in list(self._children.values()):
            yield from child.walk()

    def changes(self) -> Iterator[tuple[Folder, set[str], set[str]]]:
        """The names that have appeared and disappeared, here and in the folders of `hangsafe run` below."""
        status = os.fstat(self._descriptor)
        self.gone |= status.st_nlink == 0
        if self.gone or status.st_mtime_ns != self._listed_ns:
            settled = abs(time.time_ns() - status.st_mtime_ns) > _CLOCK_GRAIN_NS
            self._listed_ns = status.st_mtime_ns if settled else None
            before, self.names = self.names, set() if self.gone else self._list()
            self._find_children()
            if before != self.names:
                yield self, self.names - before, before - self.names
        for name, child in list(self._children.items()):
            child.gone |= name not in self.names
            yield from child.changes()
            if child.gone:
                del self._children[name]
                self._listed_ns = None  # another may have taken its name

    def _list(self) -> set[str]:
        try:
            with os.scandir(self.path) as entries:
                return {entry.name for entry in itertools.islice(entries, MAX_ENTRIES)}
        except OSError:
            return set()

    def _find_children(self) -> None:
        for name in self.names.difference(self._children) if self._depth < _MAX_DEPTH else ():
            if name.startswith(PREFIX) and len(self._children) < MAX_FOLDERS:
                with contextlib.suppress(OSError):
                    child = Folder(self.path / name, None, self)
                    if self.admits(child.uid):
                        self._children[name] = child


class Folders:
    """The journal directory. For root, if that is named `hangsafe-0`, also every user's beside it."""

    def __init__(self, journal_dir: str) -> None:
        self._own = Path(journal_dir)
        self.tops: dict[Path, Folder] = {}
        self._refused: set[Path] = set()
        self._next_find = 0.0

    def changes(self) -> Iterator[tuple[Folder, set[str], set[str]]]:
        if self._own not in self.tops or time.monotonic() > self._next_find:
            self._next_find = time.monotonic() + _FIND_EVERY_S
            self._find()
        for path, top in list(self.tops.items()):
            yield from top.changes()
            if top.gone:
                del self.tops[path]

    def _find(self) -> None:
        wanted: dict[Path, int | None] = {self._own: None}
        if os.geteuid() == 0 and self._own.name == "hangsafe-0":
            for path in self._own.parent.glob("hangsafe-*"):
                if re.fullmatch(r"hangsafe-(0|[1-9][0-9]*)", path.name):
                    wanted[path] = int(path.name.partition("-")[2])
        self._refused &= wanted.keys()
        for path in wanted.keys() - self.tops.keys():
            try:
                self.tops[path] = Folder(_through_trusted_link(path), wanted[path])
            except FileNotFoundError:
                pass
            except OSError as error:
                if path not in self._refused:
                    self._refused.add(path)
                    reason = "it is a link" if path.is_symlink() else error.strerror
                    say(f"the journals in {path} are not watched: {reason}")


def _through_trusted_link(path: Path) -> Path:
    status = path.lstat()
    return path.resolve() if stat.S_ISLNK(status.st_mode) and status.st_uid == os.geteuid() else path
