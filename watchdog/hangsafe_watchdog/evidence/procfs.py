"""Processes, as /proc shows them. One may vanish at any moment, so nothing here raises for that.

Every pid is as /proc has it. In a PID namespace that has kept its parent's /proc, system calls know other numbers.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

PAUSED = "p"  # by py-spy; the other states are the kernel's letters


@dataclass(frozen=True)
class Process:
    """Equal only to itself, even once its pid has been used again."""

    pid: int
    start_ticks: int
    parent: int = field(default=0, compare=False)
    state: str = field(default="", compare=False)

    @classmethod
    def find(cls, pid: int) -> Process | None:
        # The command's name comes first, and may hold spaces and brackets.
        fields = read(pid, "stat").rpartition(")")[2].split()
        if len(fields) < 20:
            return None
        # A zombie with several threads has only lost its main thread.
        state = "S" if fields[0] == "Z" and int(fields[17]) > 1 else state_of(pid, fields[0])
        return cls(pid, start_ticks=int(fields[19]), parent=int(fields[1]), state=state)

    def now(self) -> Process | None:
        """This process in its present state, or None if it has ended."""
        found = Process.find(self.pid)
        return found if found and found == self and found.state not in "ZX" else None

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError, FileNotFoundError):
            if not self.now():
                return
            if is_native():
                os.kill(self.pid, number)
            elif own := inner_pid(self.pid):
                os.kill(own, number)

    def command(self) -> list[str]:
        return read(self.pid, "cmdline").removesuffix("\0").split("\0") if self.now() else []

    def variables(self) -> dict[str, str]:
        """The environment that it was started with."""
        pairs = (entry.partition("=") for entry in read(self.pid, "environ").split("\0") if entry)
        return {name: value for name, _, value in pairs}


class Mapping(NamedTuple):
    start: int
    size: int
    permissions: str
    inode: int
    path: str


def read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def is_exiting(pid: int) -> bool:
    """Whether it has given up its memory, or has gone."""
    return not read(pid, "cmdline")


def mappings(pid: int) -> list[Mapping]:
    found = []
    for line in read(pid, "maps").split("\n")[:-1]:  # a path may hold what splitlines would break at
        addresses, permissions, _, _, inode, *path = line.split(maxsplit=5)
        start, end = (int(part, 16) for part in addresses.split("-"))
        found.append(Mapping(start, end - start, permissions, int(inode), "".join(path)))
    return found


def link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def own_pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def own_pid() -> int:
    return int(os.readlink("/proc/self"))


@functools.cache
def is_native() -> bool:
    """Whether /proc has the pids that this process's system calls take."""
    return len(_pids_of(own_pid())) <= 1


def pid_namespace() -> int:
    """The one whose pids /proc has, or 0 for an outer one."""
    return own_pid_namespace() if is_native() else 0


def inner_pid(pid: int) -> int:
    """For system calls. It is 0 for a process that is not in this one's namespace, nor below a process that is."""
    if is_native():
        return pid
    depth, process = len(_pids_of(own_pid())) - 1, Process.find(pid)
    while process and link(process.pid, "ns/pid") != link(own_pid(), "ns/pid"):
        process = Process.find(process.parent)
    return next(iter(_pids_of(pid)[depth:]), 0) if process else 0


def find_child(pid: int) -> Process | None:
    """By the pid that this process was given when it started it."""
    if is_native():
        return Process.find(pid)
    children = (Process.find(int(name)) for name in os.listdir("/proc") if name.isdecimal())
    return next((each for each in children if each and each.parent == own_pid() and inner_pid(each.pid) == pid), None)


def state_of(tid: int, letter: str) -> str:
    """py-spy pauses a process as a debugger does, but only for as long as it takes to read its stacks."""
    if letter != "t":
        return letter
    tracer = re.search(r"\nTracerPid:\s*(\d+)", read(tid, "status"))
    is_debugger = tracer and read(int(tracer[1]), "comm") not in ("py-spy\n", "")  # which may have let go by now
    return "t" if is_debugger else PAUSED


def _pids_of(pid: int) -> list[int]:
    return [int(word) for word in read(pid, "status").partition("\nNSpid:")[2].partition("\n")[0].split()]


def descendants(root: int, without: int = 0) -> list[Process]:
    """The living processes below `root`, parents first, leaving out `without` and all below that."""
    children: dict[int, list[Process]] = {}
    for name in os.listdir("/proc"):
        if name.isdecimal() and int(name) != without and (process := Process.find(int(name))):
            children.setdefault(process.parent, []).append(process)
    found = children.pop(root, [])
    for process in found:
        found += children.pop(process.pid, [])
    return [process for process in found if process.state not in "ZX"]
