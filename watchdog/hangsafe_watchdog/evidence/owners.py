"""What may be done on a journal's word: no more than the journal's owner could do."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pwd
import subprocess
import sys
import time
import tokenize
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hangsafe._diagnosis.sites import line_reader

from . import procfs
from .procfs import Process

if TYPE_CHECKING:
    from hangsafe._native import Status

QUOTING_DEADLINE_S = 5.0

# Enters the job's file system and becomes its user before it opens anything.
_READ_AS_OWNER = """
import os, stat, sys
root, uid, path, *groups = sys.argv[1:]
if not os.path.samestat(os.stat(root), os.stat("/")):
    os.chroot(root)
os.chdir("/")
if int(uid) != os.geteuid():
    os.setgroups([int(group) for group in groups])
    os.setgid(int(groups[0]))
    os.setuid(int(uid))
if stat.S_ISREG(os.stat(path).st_mode):
    sys.stdout.buffer.write(os.read(os.open(path, os.O_RDONLY | os.O_NONBLOCK), 4 << 20))
"""


def may_inspect(uid: int, process: Process) -> bool:
    """Whether that user could trace and signal the process. For the watcher's own user, the kernel will see to it."""
    if uid in (0, os.geteuid()):
        return True
    try:
        # The kernel gives this file to root when a process has made itself private, as a setuid program has.
        traceable = os.stat(f"/proc/{process.pid}/environ").st_uid == uid
    except OSError:
        return False
    return traceable and set(_numbers(process.pid, "Uid")) == {uid}


def identify(status: Status, inode: int | None) -> Process | None:
    """The process that a journal is about, as this watcher knows it, or None if that cannot be established.

    Given the journal's `inode`, a living process must also have that file mapped.
    """
    is_contained = status["pid_namespace"] != procfs.pid_namespace()
    if is_contained and not status["alive"]:
        return None
    process = locate(status["pid"], status["start_ticks"], status["pid_namespace"])
    if process is None:
        return None
    if not (living := process.now()):
        holder = Process.find(process.pid)
        return None if status["alive"] or (holder and holder != process) else process
    if not may_inspect(status["uid"], living) or (inode is not None and not _maps(living, inode)):
        return None
    return living


def locate(pid: int, start_ticks: int, namespace: int) -> Process | None:
    """The process that has that pid in that PID namespace, as this watcher knows it."""
    if namespace == procfs.pid_namespace():
        return Process(pid, start_ticks)
    for outer in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        if procfs.link(outer, "ns/pid") == f"pid:[{namespace}]" and _numbers(outer, "NSpid")[-1:] == [pid]:
            process = Process.find(outer)
            return process if process and process.start_ticks == start_ticks else None
    return None


def outer_thread_ids(pid: int) -> dict[int, int]:
    """From the ids that a process in a child PID namespace knows its threads by, to those that this watcher sees."""
    try:
        tids = [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return {}
    return {inner[-1]: tid for tid in tids if (inner := _numbers(tid, "NSpid"))}


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@contextlib.contextmanager
def quoting_as(uid: int, process: Process, contained: bool) -> Iterator[None]:
    """Inside, lines of source are read with that user's rights, from the files as that process sees them.

    `contained` says that it ran in a container, whose files are out of reach once it has ended.
    """
    deadline = time.monotonic() + QUOTING_DEADLINE_S
    lines_of = functools.cache(lambda path: _read_as(uid, process, path, deadline))
    unreachable = not may_inspect(uid, process) if process.now() else contained or not process.pid

    def read_line(path: str, number: int) -> str:
        return "".join(lines_of(path)[number - 1 : number]) if number > 0 and not unreachable else ""

    token = line_reader.set(None if uid == os.geteuid() and not contained and _shares_root(process) else read_line)
    try:
        yield
    finally:
        line_reader.reset(token)


def _read_as(uid: int, process: Process, path: str, deadline: float) -> list[str]:
    if not os.path.isabs(path):
        return []
    if process.now():
        root, groups = f"/proc/{process.pid}/root", _numbers(process.pid, "Gid")[:1] + _numbers(process.pid, "Groups")
    else:
        root, groups = "/", _groups_of(uid)
    try:
        source = subprocess.run(
            [sys.executable, "-ISc", _READ_AS_OWNER, root, str(uid), path, *map(str, groups)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=max(deadline - time.monotonic(), 0),
        ).stdout
        encoding, _ = tokenize.detect_encoding(io.BytesIO(source).readline)
        return io.TextIOWrapper(io.BytesIO(source), encoding, errors="replace").readlines()
    except (OSError, ValueError, SyntaxError, LookupError, subprocess.TimeoutExpired):
        return []


def _shares_root(process: Process) -> bool:
    try:
        return not process.now() or os.path.samefile(f"/proc/{process.pid}/root", "/")
    except OSError:
        return False


def _groups_of(uid: int) -> list[int]:
    try:
        return [pwd.getpwuid(uid).pw_gid]
    except KeyError:
        return [65534]  # nogroup


def _maps(process: Process, inode: int) -> bool:
    return any(each.inode == inode and ".journal" in each.path for each in procfs.mappings(process.pid))


def _numbers(pid: int, field: str) -> list[int]:
    line = procfs.read(pid, "status").partition(f"\n{field}:")[2].partition("\n")[0]
    return [int(word) for word in line.split()]
