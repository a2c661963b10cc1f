"""A job's processes, and the strangers that its waits lead to."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..procfs import Process, own_pid
from .files import OpenFiles, numbers_in, owner
from .processes import Observed

_MAX_PROCESSES = 1024


class Tree:
    def __init__(self, stall_after: float, may_inspect: Callable[[Process], bool]) -> None:
        self.stall_after = stall_after
        self.members: dict[int, Observed] = {}
        self.files = OpenFiles()  # good until the next `read`
        self._may_inspect = may_inspect
        self._known: dict[int, Observed] = {}
        self._watchers: set[int] = set()  # reporters and their children
        self._strangers: tuple[float, OpenFiles, list[int]] | None = None

    def read(self, processes: Iterable[Process], helpers: list[int], now: float) -> None:
        """`processes` has parents before their children."""
        self.files, self.members = OpenFiles(helpers), {}
        watchers = self._watchers = set()
        for process in list(processes)[:_MAX_PROCESSES]:
            if process.parent in watchers:
                watchers.add(process.pid)
            elif found := self._observed(process):
                found.read(now, self.files)
                if found.role == "reporter":
                    watchers.add(process.pid)
                else:
                    self.members[process.pid] = found

    def read_leads(self, pids: Iterable[int], now: float) -> list[Observed]:
        """The cheap check: a few small reads for each."""
        self.files = OpenFiles()
        leads = [lead for pid in pids if (lead := self.find(pid))]
        for lead in leads:
            lead.read(now, self.files, only_main=True)
        return leads

    def find(self, pid: int) -> Observed | None:
        process = Process.find(pid)
        return self._observed(process) if process and process.state not in "ZX" else None

    def forget_all_but(self, strangers: Iterable[int]) -> None:
        """And those of the last `read`."""
        pids = [*self.members, *self._watchers, *strangers]
        self._known = {pid: self._known[pid] for pid in pids if pid in self._known}

    def strangers(self, pid: int, now: float) -> tuple[OpenFiles, list[int]]:
        """The other processes of that one's user. Reading all their descriptors is dear, so this is kept a while."""
        if self._strangers is None or now - self._strangers[0] > self.stall_after:
            user, me = owner(pid), own_pid()
            pids = [each for each in numbers_in("/proc") if each != me and owner(each) == user]
            self._strangers = now, OpenFiles(), pids
        _, files, pids = self._strangers
        return files, [each for each in pids if each not in self.members]

    def _observed(self, process: Process) -> Observed | None:
        if not self._may_inspect(process):
            return None
        if process.pid not in self._known or self._known[process.pid].process != process:
            self._known[process.pid] = Observed(process, self.stall_after)
        return self._known[process.pid]
