"""Jobs that are given by a process: `dump`, the daemon's --pid and --match, and the pytest plugin."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from hangsafe._base import settings

from . import procfs
from .jobs import Job
from .journals import Journal
from .launchers import name_of
from .procfs import Process, own_pid
from .state_files import SUFFIX as STATE_SUFFIX

TREE_PREFIX = "tree-"  # of the state of a job that has no journal to keep it beside
# What a job's own variables decide, unless its watcher was told otherwise.
OWN_SETTINGS = ("stall_after", "on_hang", "kill_after")
_MATCH_EVERY_S = 2.0
_FIND_JOURNALS_EVERY_S = 1.0


class NamedJobs:
    """Those of --pid and --match."""

    def __init__(
        self, roots: list[Process], patterns: list[re.Pattern[str]], base: settings.Settings, chosen: dict[str, str]
    ) -> None:
        self._roots = roots
        self._patterns = patterns
        self._base = base
        self._chosen = chosen
        self._jobs: dict[Process, Job] = {}
        self._lineages: dict[Process, list[Process]] = {}
        self._next_match = 0.0

    def beside(self, discovered: list[Job]) -> list[Job]:
        """All the jobs. A named tree takes the place of those found inside it, and reports if they would have."""
        if not (self._roots or self._patterns):
            return discovered
        if time.monotonic() > self._next_match:
            self._next_match = time.monotonic() + _MATCH_EVERY_S
            self._refresh()
        for process in [process for process in self._jobs if not process.now()]:
            del self._jobs[process]
        jobs = dict.fromkeys(self._jobs.values(), True)
        inner: dict[Job | None, list[Job]] = {}
        for job in discovered:
            outer = next((self._jobs[each] for each in self._lineage(job.process) if each in self._jobs), None)
            jobs[outer or job] = jobs.get(outer or job, True) and job.owned
            inner.setdefault(outer, []).append(job)
        for job in self._jobs.values():
            job.owned, job.state_paths = jobs[job], partial(self._state_paths, job.process, inner.get(job, []))
        return list(jobs)

    def _state_paths(self, root: Process, inner: list[Job]) -> list[Path]:
        own = Path(self._base.journal_dir, f"{TREE_PREFIX}{root.pid}-{root.start_ticks}{STATE_SUFFIX}")
        return [path for job in inner for path in job.state_paths()] or [own]

    def _refresh(self) -> None:
        self._lineages.clear()
        for process in [*self._roots, *(each for pattern in self._patterns for each in matching(pattern))]:
            if process.now() and self._jobs.keys().isdisjoint(self._lineage(process)):
                own = settings_for(process.variables(), self._base, self._chosen)
                self._jobs[process] = tree_job(process, own, owned=True)

    def _lineage(self, process: Process) -> list[Process]:
        if process not in self._lineages:
            self._lineages[process] = [process, *ancestors(process.now() or process)]
        return self._lineages[process]


def with_descendants(roots: list[Process]) -> list[Process]:
    """The living ones, parents first."""
    found = list(dict.fromkeys(living for root in roots if (living := root.now())))
    children: dict[int, list[Process]] = {}
    for process in _everyone() if found else []:
        children.setdefault(process.parent, []).append(process)
    for process in found:
        found += children.pop(process.pid, [])
    return [process for process in dict.fromkeys(found) if process.pid != own_pid() or process in roots]


def journal_processes(paths: Iterable[Path]) -> list[Process]:
    processes = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if process := Journal(path).process:
                processes.append(process)
    return processes


def ancestors(process: Process) -> list[Process]:
    """Nearest first."""
    found = [process]
    while len(found) < 256 and (parent := Process.find(found[-1].parent)):
        found.append(parent)
    return found[1:]


def matching(pattern: re.Pattern[str]) -> list[Process]:
    """The topmost processes whose command line matches, other than hangsafe's commands and this one's ancestors."""
    me = Process.find(own_pid())
    unwanted = {me, *ancestors(me)} if me else set()
    commands = {process: procfs.read(process.pid, "cmdline").replace("\0", " ") for process in _everyone()}
    found = {
        process
        for process, command in commands.items()
        if command and pattern.search(command) and process not in unwanted and not _is_watcher(command)
    }
    return [process for process in found if found.isdisjoint(ancestors(process))]


def tree_job(process: Process, job_settings: settings.Settings, owned: bool) -> Job:
    """The journals are found through the processes that have them mapped, wherever they are kept."""
    paths: dict[Process, Path] = {}
    next_find = 0.0

    def processes() -> list[Process]:
        found = filter(job.may_inspect, with_descendants([process]))
        return [each for each in found if not _is_watcher(" ".join([*each.command(), ""]))]

    def journal_paths() -> list[Path]:
        nonlocal next_find
        if time.monotonic() < next_find:
            return list(paths.values())
        next_find = time.monotonic() + _FIND_JOURNALS_EVERY_S
        for each in processes():
            if each not in paths and (path := _mapped_journal(each)):
                paths[each] = path
        for each in [each for each, path in paths.items() if not os.path.lexists(path)]:
            del paths[each]
        return list(paths.values())

    command, variables = process.command(), process.variables()
    job = Job(name_of(command, variables), process, journal_paths, processes, command, variables, owned, job_settings)
    with contextlib.suppress(OSError):
        job.uid = os.stat(f"/proc/{process.pid}").st_uid
    return job


def settings_for(variables: dict[str, str], base: settings.Settings, chosen: dict[str, str]) -> settings.Settings:
    """`base`, but for what the job has set for itself and the watcher has not `chosen`."""
    values = dict(vars(base))
    for field in OWN_SETTINGS:
        name = settings.PREFIX + field.upper()
        if name not in chosen and variables.get(name):
            with contextlib.suppress(ValueError):
                values[field] = settings.parse(field, variables[name], name)
    return settings.Settings(values)


def _mapped_journal(process: Process) -> Path | None:
    # A forked child also has its parent's mapped, so go by the name.
    found = re.search(
        rf" (/.*/\d+-{process.start_ticks}-\d+\.journal)$", procfs.read(process.pid, "maps"), re.MULTILINE
    )
    if found is None:
        return None
    path = Path(found[1])
    return path if os.path.lexists(path) else Path(f"/proc/{process.pid}/root{path}")


def _is_watcher(command: str) -> bool:
    return (
        re.search(r"(hangsafe|hangsafe_watchdog) (watchdog|reporter|top|dump) |py-spy (dump|record) ", command)
        is not None
    )


def _everyone() -> list[Process]:
    found = (Process.find(int(name)) for name in os.listdir("/proc") if name.isdecimal())
    return [process for process in found if process and process.state not in "ZX"]
