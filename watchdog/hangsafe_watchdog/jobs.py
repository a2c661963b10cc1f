"""What a watcher watches. A watcher's scope is the list of jobs that it is given on each look."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .console import say
from .procfs import Process

TERM_GRACE_S = 5.0
KILL_GRACE_S = 5.0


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

    def end(self) -> list[Process]:
        """SIGTERM, then SIGKILL, to every process, those started meanwhile too. Returns any that outlive that."""
        say(f"ending {self.name} and all its processes, as --on-hang kill asks")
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
