"""Who has which pipe, socket or locked file open."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable
from functools import cached_property

from .. import procfs
from .sockets import Socket, sockets_seen_by

_FLAGS = re.compile(r"flags:\s*([0-7]+)")
_PIDFD = re.compile(r"^Pid:\s*(\d+)", re.MULTILINE)
_WRITE_LOCK = re.compile(r"^lock:.* WRITE ", re.MULTILINE)
_OUR_FILES = re.compile(r"\.journal\b|/watcher\.lock$")


def numbers_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]
    except OSError:
        return []


def owner(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


class OpenFiles:
    """One moment's view. Each table is read when it is first needed."""

    def __init__(self, helpers: Iterable[int] = ()) -> None:
        """What goes to and from the `helpers`, which a framework runs for itself, is not counted as traffic."""
        self._helpers = helpers
        self._links: dict[int, dict[int, str]] = {}
        self._sockets: dict[str, dict[int, Socket]] = {}

    def links(self, pid: int) -> dict[int, str]:
        if pid not in self._links:
            self._links[pid] = {fd: procfs.link(pid, f"fd/{fd}") for fd in numbers_in(f"/proc/{pid}/fd")}
        return self._links[pid]

    @cached_property
    def _helpers_links(self) -> set[str]:
        return {link for pid in self._helpers for link in self.links(pid).values()}

    def sockets(self, pid: int) -> dict[int, Socket]:
        namespace = procfs.link(pid, "ns/net")
        if namespace not in self._sockets:
            self._sockets[namespace] = sockets_seen_by(pid)
        return self._sockets[namespace]

    def socket(self, pid: int, link: str) -> Socket | None:
        return self.sockets(pid).get(int(link[8:-1])) if link.startswith("socket:[") else None

    def traffic(self, pid: int, descriptors: Iterable[tuple[int, bool]]) -> dict[str, tuple[int, str]]:
        """For each connection among the descriptors, its count of bytes and the state of its buffers."""
        found = {}
        for fd, writes in descriptors:
            link = procfs.link(pid, f"fd/{fd}")
            if (
                (end := self.socket(pid, link))
                and end.protocol == "tcp"
                and not end.listening
                and f"socket:[{end.peer}]" not in self._helpers_links
            ):
                # A slow reader empties its own buffer long before the writer is let on.
                peer = self.sockets(pid).get(end.peer) if writes else None
                found[link] = (end.transferred, end.queued + (peer.queued if peer else ""))
        return found

    def holders(self, pids: Iterable[int], link: str, test: Callable[[str], bool] | None = None) -> list[int]:
        """Those of the processes that have it open, through a descriptor whose fdinfo passes the test."""
        return [
            pid
            for pid in pids
            for fd, target in self.links(pid).items()
            if target == link and (test is None or test(procfs.read(pid, f"fdinfo/{fd}")))
        ]

    def regular_files(self, pid: int) -> list[str]:
        links = dict.fromkeys(self.links(pid).values())
        return [link for link in links if link.startswith("/") and not _OUR_FILES.search(link)]


def can_read(info: str) -> bool:
    return _access(info) in (os.O_RDONLY, os.O_RDWR)


def can_write(info: str) -> bool:
    return _access(info) in (os.O_WRONLY, os.O_RDWR)


def has_lock(info: str) -> bool:
    """Unlike /proc/locks, this finds the living holder of a lock that was inherited."""
    return "\nlock:" in info


def has_write_lock(info: str) -> bool:
    return _WRITE_LOCK.search(info) is not None


def is_pipe(pid: int, fd: int, link: str) -> bool:
    if not link.startswith("/"):
        return link.startswith("pipe:")
    try:
        return stat.S_ISFIFO(os.stat(f"/proc/{pid}/fd/{fd}").st_mode)
    except OSError:
        return False


def process_behind(pid: int, fd: int) -> int:
    """The process that a pidfd stands for, else 0."""
    found = _PIDFD.search(procfs.read(pid, f"fdinfo/{fd}"))
    return int(found[1]) if found else 0


def _access(info: str) -> int | None:
    found = _FLAGS.search(info)
    return int(found[1], 8) & os.O_ACCMODE if found else None
