"""What a watcher watches. A watcher's scope is the list of jobs that it is given on each look."""

from __future__ import annotations

import hashlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from hangsafe._base.launchers import boot_id
from hangsafe._base.settings import Settings, load
from hangsafe._diagnosis.masking import Mask
from hangsafe._diagnosis.published import About

from ..console import say
from . import procfs
from .launchers import labels_of
from .owners import may_inspect
from .procfs import Process

TERM_GRACE_S = 5.0
KILL_GRACE_S = 5.0
_MOST_WORDS, _MOST_CHARACTERS = 200, 500  # of the command that the pages show


@dataclass(eq=False)
class Job:
    """Processes whose waits go into one graph."""

    name: str
    process: Process  # the one that stands for the job in reports
    journal_paths: Callable[[], list[Path]]
    processes: Callable[[], list[Process]]  # all the living ones, with or without a journal
    command: list[str]
    variables: dict[str, str]
    owned: bool = True  # this watcher holds the job's lock, so it reports and acts; any other only counts
    settings: Settings = field(default_factory=lambda: load({}))
    uid: int = field(default_factory=os.geteuid)
    discovered: bool = False  # known only through its journals, which are not trusted
    ranks: bool = False  # it is the tasks of one launch, each a process tree of its own
    changed: bool = False  # its files have changed, so it is due for a look
    state_paths: Callable[[], list[Path]] = list  # where its one watcher publishes
    is_partial: bool = False  # it may be only one process of a larger job

    @cached_property
    def about(self) -> About:
        """Its id is the same for every watcher that finds it by the same process."""
        process, mask = self.process, Mask(self.variables)
        identity = f"{boot_id()} {process.pid or os.urandom(8).hex()} {process.start_ticks}"
        return About(
            id=hashlib.sha256(identity.encode()).hexdigest()[:12],
            name=mask(self.name),
            command=mask.command([word[:_MOST_CHARACTERS] for word in self.command[:_MOST_WORDS]]),
            directory=mask(procfs.link(process.pid, "cwd")) if process.now() and self.may_inspect(process) else "",
            labels=mask(labels_of(self.variables)),
        )

    @property
    def stall_after(self) -> float:
        return self.settings.stall_after

    def may_inspect(self, process: Process) -> bool:
        """Ask at each use: a process can become another user's at any time."""
        return may_inspect(self.uid, process) or not process.now()

    def part_with(self, pids: set[int]) -> Job:
        """Only the process trees that hold one of `pids`: the tasks of one launch may have nothing to do together."""
        everyone = {process.pid: process for process in self.processes()}

        def top(process: Process) -> Process:
            return top(everyone[process.parent]) if process.parent in everyone else process

        tops = {top(everyone[pid]) for pid in pids if pid in everyone}
        spared = {process for process in everyone.values() if top(process) not in tops}

        def processes() -> list[Process]:
            for process in (found := self.processes()):
                if any(process.parent == other.pid for other in spared):
                    spared.add(process)
            return [process for process in found if process not in spared]

        return replace(self, processes=processes)

    def end(self) -> list[Process]:
        """SIGTERM, then SIGKILL, to every process, those started meanwhile too. Returns any that outlive that."""
        why = "as --on-hang kill asks" if self.settings.on_hang == "kill" else "since its waits cannot be made to raise"
        say(f"ending {self.name} and all its processes, {why}")
        # A process whose parent dies may leave the tree, so remember each one that was ever in it.
        known: set[Process] = set()
        # A stopped process acts on SIGTERM only once it runs again.
        for numbers, grace in ([signal.SIGTERM, signal.SIGCONT], TERM_GRACE_S), ([signal.SIGKILL], KILL_GRACE_S):
            signalled: set[Process] = set()
            deadline = time.monotonic() + grace
            while time.monotonic() < deadline:
                known = {process for process in known.union(self.processes()) if process.now()}
                if not known:
                    return []
                for process in known - signalled:
                    for number in numbers:
                        process.signal(number)
                signalled |= known
                time.sleep(0.05)
        survivors = [process for process in known if process.now()]
        for process in survivors:
            say(f"pid {process.pid} outlived SIGKILL: it is stuck in the kernel, or belongs to another user")
        return survivors
