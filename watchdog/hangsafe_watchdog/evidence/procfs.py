"""Processes, as /proc shows them. One may vanish at any moment, so nothing here raises for that."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from typing import NamedTuple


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
        state = "S" if fields[0] == "Z" and int(fields[17]) > 1 else fields[0]
        return cls(pid, start_ticks=int(fields[19]), parent=int(fields[1]), state=state)

    def now(self) -> Process | None:
        """This process in its present state, or None if it has ended."""
        found = Process.find(self.pid)
        return found if found and found == self and found.state not in "ZX" else None

    def signal(self, number: int) -> None:
        if self.now():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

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
