"""A job's processes, and its leads: the main threads whose standing still means that the job does."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from ..procfs import Process
from .files import OpenFiles, numbers_in, owner
from .processes import Observed
from .threads import Thread

_MAX_PROCESSES = 1024


class Tree:
    def __init__(self, root: Process, stall_after: float, may_inspect: Callable[[Process], bool]) -> None:
        self._may_inspect = may_inspect
        self.root = root
        self.stall_after = stall_after
        self.members: dict[int, Observed] = {}
        self.launchers: set[int] = set()
        self.files = OpenFiles()
        self._known: dict[int, Observed] = {}
        self._leads: list[Observed] = []
        self._children: dict[Observed, list[Observed]] = {}  # like `files`, good until the next sample
        self._strangers: tuple[float, OpenFiles, list[int]] | None = None

    def observed(self, pid: int) -> Observed | None:
        process = Process.find(pid)
        if process is None or process.state in "ZX":
            self._known.pop(pid, None)
            return None
        if pid not in self._known or self._known[pid].process != process:
            if not self._may_inspect(process):
                return None
            self._known[pid] = Observed(process, self.stall_after)
        return self._known[pid]

    def children(self, parent: Observed) -> list[Observed]:
        if parent not in self._children:
            found = (self.observed(pid) for pid in parent.children() if pid != os.getpid())
            self._children[parent] = [child for child in found if child and child.watcher_command != "reporter"]
        return self._children[parent]

    def below(self, parents: Iterable[Observed]) -> dict[int, Observed]:
        """These processes and all their descendants."""
        found = {each.pid: each for each in parents}
        queue = list(found.values())
        for parent in queue:
            for child in self.children(parent):
                if child.pid not in found and len(found) < _MAX_PROCESSES:
                    found[child.pid] = child
                    queue.append(child)
        return found

    def sample_leads(self, now: float) -> None:
        """The cheap check: a few small reads for each lead."""
        self.files, self._children = OpenFiles(), {}
        root = self.observed(self.root.pid)
        self.launchers, known_launchers = set(), self.launchers
        self._leads = self._leads_from(root, now, known_launchers) if root and root.process == self.root else []

    def sample_all(self, now: float, others: Iterable[int]) -> None:
        """Every thread of the tree, and of `others`, which belong to the job wherever they are."""
        self.files, self._children = OpenFiles(), {}
        tops = [self.observed(pid) for pid in {*others, *([self.root.pid] if self.root.now() else [])}]
        self.members = self.below(top for top in tops if top)
        for member in self.members.values():
            member.sample(now, self.files)
        patience = max(self.stall_after, 5)
        self._known = {
            pid: each for pid, each in self._known.items() if pid in self.members or now - each.sampled_at < patience
        }

    def leads(self) -> list[tuple[Observed, Thread]]:
        return [(each, each.threads[each.pid]) for each in self._leads if each.pid in each.threads]

    def strangers(self, now: float) -> tuple[OpenFiles, list[int]]:
        """The other processes of the job's user. Reading all their descriptors is dear, so the view is kept a while."""
        if self._strangers is None or now - self._strangers[0] > self.stall_after:
            user = owner(self.root.pid)
            pids = [pid for pid in numbers_in("/proc") if pid != os.getpid() and owner(pid) == user]
            self._strangers = now, OpenFiles(), pids
        _, files, pids = self._strangers
        return files, [pid for pid in pids if pid not in self.members]

    def _leads_from(self, process: Observed, now: float, known_launchers: set[int]) -> list[Observed]:
        main = process.thread(process.pid, now)
        if now - main.sampled_at >= self.stall_after / 30:
            main.sample(now, self.files)
        known = process.pid in known_launchers or process.watcher_command == "run"
        if not known and main.quiet_since > main.dozing_since:
            process.look_for_a_poll(main, now)
        if not known and now - main.quiet_since < self.stall_after / 10:
            return [process]
        launched = self._launched(process)
        if not launched or not (known or _only_launches(process, main, now)):
            return [process]
        self.launchers.add(process.pid)
        return [lead for child in launched for lead in self._leads_from(child, now, known_launchers)]

    def _launched(self, parent: Observed) -> list[Observed]:
        """The children through which it runs other Python programs. Its own workers are not among them."""
        launched = []
        for child in self.children(parent):
            command = child.command
            is_worker = "from multiprocessing." in " ".join(command) or (parent.is_python and command == parent.command)
            if not is_worker and (child.is_python or any(each.is_python for each in self.below([child]).values())):
                launched.append(child)
        return launched


def _only_launches(process: Observed, main: Thread, now: float) -> bool:
    """A shell, mpiexec or torchrun waits for as long as the job runs, which is no news."""
    if not process.is_python:
        return True
    stack = process.stack(main, now)
    frames = stack.frames if stack else []
    return bool(frames) and all(not each.is_users or os.path.dirname(each.file).endswith("/bin") for each in frames)
