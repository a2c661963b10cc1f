"""Finds the host's jobs through their journals, and takes charge of those that have no other watcher."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from hangsafe._base.settings import Settings
from hangsafe._diagnosis.report import Report

from ..console import say
from ..evidence.folders import Folder, Folders
from ..evidence.jobs import Job
from ..evidence.journals import KEEP_DEAD_S, Journal, has_owner, remove_journal, script_in, shown, unlink
from ..evidence.launchers import job_key, name_of
from ..evidence.locks import CLAIM_SUFFIX, is_locked, try_lock
from ..evidence.owners import may_inspect
from ..evidence.procfs import Process
from ..evidence.run_folder import LOCK_NAME, SHARED_PREFIX, remove_if_abandoned
from ..evidence.state_files import RUN_STATE, state_beside
from ..evidence.state_files import SUFFIX as STATE_SUFFIX
from ..evidence.trees import TREE_PREFIX, ancestors, settings_for, with_descendants
from . import report_files
from .incidents import NOTICE_SUFFIX

_SUFFIX = ".journal"
_CLAIM_EVERY_S = 2.0
_SWEEP_EVERY_S = 30.0


@dataclass
class _Member:
    folder: Folder
    process: Process | None
    is_main: bool
    lock: int | None = None
    claim: int | None = None

    def unlock(self) -> None:
        if self.lock is not None:
            os.close(self.lock)
            self.lock = None

    def drop_claim(self, journal: Path) -> None:
        if self.claim is not None:
            unlink(Path(f"{journal}{CLAIM_SUFFIX}"))
            os.close(self.claim)
            self.claim = None


class _Group:
    """One job's journals. `state` is where a watcher that was given the job publishes it, journals or none."""

    def __init__(self, uid: int, state: Path | None) -> None:
        self.members: dict[Path, _Member] = {}
        self.state = state
        self.job = Job("", Process(0, 0), lambda: list(self.members), self._processes, [], {}, False, uid=uid)
        self.job.discovered, self.job.state_paths = True, self._state_paths

    @classmethod
    def around(cls, journal: Journal, folder: Folder, settings: Settings, chosen: dict[str, str]) -> _Group:
        group = cls(journal.status["uid"], folder.path / RUN_STATE if folder.parent else None)
        job = group.job
        job.process = journal.process or job.process
        job.command = job.process.command()
        job.variables = job.process.variables() if job.command else {}
        job.name = name_of(job.command or script_in(journal), job.variables)
        job.settings = settings_for(job.variables, settings, chosen)
        return group

    @property
    def is_there(self) -> bool:
        return bool(self.members or (self.state and is_locked(self.state)))

    @property
    def is_taking_over(self) -> bool:
        return not self.job.owned and any(member.claim is not None for member in self.members.values())

    def claim(self) -> None:
        """All of the job's locks or none, so that whoever has the rest can have those too."""
        members = self.members.values()
        # A process that cannot be seen from here is better served by its own reporter.
        free = (
            bool(members)
            and all(member.process for member in members)
            and not any(
                folder.parent and is_locked(folder.path / LOCK_NAME) for folder in {member.folder for member in members}
            )
        )
        owned = free and all(self._lock(path, member) for path, member in self.members.items())
        self.job.changed, self.job.owned = self.job.changed or owned != self.job.owned, owned
        for path, member in self.members.items():
            if not self.job.owned:
                member.unlock()
            if self.job.owned or not free:
                member.drop_claim(path)
            elif member.claim is None and is_locked(Path(f"{path}.lock")):
                # A reporter sees one process, and this watcher the whole job.
                with contextlib.suppress(OSError):
                    member.claim = try_lock(Path(f"{path}{CLAIM_SUFFIX}"), self.job.uid)

    def _state_paths(self) -> list[Path]:
        """Beside each journal whose process might start a reporter, for that to carry on from."""
        mains = [path for path, member in list(self.members.items()) if member.is_main] or list(self.members)[:1]
        return [*filter(None, [self.state]), *map(state_beside, mains)]

    def _lock(self, path: Path, member: _Member) -> bool:
        if member.lock is None and os.path.lexists(path):
            with contextlib.suppress(OSError):
                member.lock = try_lock(Path(f"{path}.lock"), self.job.uid, attempts=5 if self.job.owned else 1)
        return member.lock is not None

    def _processes(self) -> list[Process]:
        roots = [member.process for member in list(self.members.values()) if member.process]
        return [process for process in with_descendants(roots) if may_inspect(self.job.uid, process)]


class Discovery:
    """`chosen` are the variables in which the watcher overrules jobs. One that is `passive` changes no file."""

    def __init__(self, settings: Settings, chosen: dict[str, str], passive: bool = False) -> None:
        self.notices: list[tuple[Report, int]] = []  # other watchers' reports with their owners, for the caller to take
        self.unreadable: set[Path] = set()
        self._settings = settings
        self._chosen = chosen
        self._passive = passive
        self._folders = Folders(settings.journal_dir)
        self._groups: dict[Hashable, _Group] = {}
        self._key_of_path: dict[Path, Hashable] = {}
        self._key_of_process: dict[Process, Hashable] = {}
        self._dead_since: dict[Path, float] = {}
        self._next_claim = self._next_sweep = 0.0

    def jobs(self) -> list[Job]:
        grown = set()
        for folder, added, removed in self._folders.changes():
            for name in removed:
                if name.endswith(_SUFFIX):
                    self._forget(folder.path / name)
                elif name == RUN_STATE or name.startswith(TREE_PREFIX):
                    self._forget_state(folder.path / name)
            # Parents first, so that a child finds its parent's job.
            for name in sorted(added, key=_start_ticks):
                if name.endswith(_SUFFIX):
                    grown.add(self._adopt(folder, folder.path / name))
                elif (name == RUN_STATE and folder.parent) or (name.startswith(TREE_PREFIX) and self._passive):
                    self._adopt_state(folder, folder.path / name)
                elif name.endswith(NOTICE_SUFFIX) and not self._passive:
                    self._read_notice(folder, folder.path / name)
                elif ".incident-" in name:
                    self._touch(folder.path / name.partition(".incident-")[0])
        if not self._passive:
            self._keep_house(grown)
        return [group.job for group in self._groups.values() if group.is_there]

    def _keep_house(self, grown: set[Hashable]) -> None:
        now = time.monotonic()
        for top in self._folders.tops.values():
            top.claim()
        if now > self._next_claim:
            self._next_claim = now + _CLAIM_EVERY_S
            grown |= {key for key, group in self._groups.items() if not group.job.owned}
        grown |= {key for key, group in self._groups.items() if group.is_taking_over}
        for key in grown & self._groups.keys():
            self._groups[key].claim()
        if now > self._next_sweep:
            self._next_sweep = now + _SWEEP_EVERY_S
            self._sweep()

    def _adopt(self, folder: Folder, path: Path) -> Hashable:
        try:
            if not folder.admits(path.lstat().st_uid):
                return None
            journal = Journal(path, trusted=False)
            key = self._key_for(folder, journal)
            if not (group := self._groups.get(key)) or not group.members:
                group = _Group.around(journal, folder, self._settings, self._chosen)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self.unreadable.add(path)
            if not self._passive:
                say(f"a process is not watched, because its journal cannot be read: {shown(path, error)}")
            return None
        self._groups[key], self._key_of_path[path] = group, key
        group.members[path] = _Member(folder, journal.process, journal.status["role"] == "main")
        group.job.changed = True
        group.job.ranks = folder.name.startswith(SHARED_PREFIX) or key[0] == "ranks"
        if journal.process:
            self._key_of_process[journal.process] = key
        return key

    def _adopt_state(self, folder: Folder, path: Path) -> None:
        """A job that is not Python has no journal to be found by."""
        with contextlib.suppress(OSError):
            if folder.admits(uid := path.lstat().st_uid):
                key = ("run", uid, folder) if folder.parent else ("tree", uid, (folder, path))
                self._groups.setdefault(key, _Group(uid, path))

    def _forget_state(self, path: Path) -> None:
        self._groups = {key: group for key, group in self._groups.items() if group.members or group.state != path}

    def _key_for(self, folder: Folder, journal: Journal) -> tuple[str, int, Hashable]:
        uid, process = journal.status["uid"], journal.process and journal.process.now()
        if folder.parent:
            return "run", uid, folder
        if process:
            for ancestor in ancestors(process):
                key = self._key_of_process.get(ancestor)
                if isinstance(key, tuple) and key[0] != "run" and key[1] == uid:
                    return key
            if launch := job_key(process.variables(), process.pid):
                return "ranks", uid, (launch, journal.status["pid_namespace"])
        return "process", uid, journal.path

    def _forget(self, path: Path) -> None:
        self.unreadable.discard(path)
        self._dead_since.pop(path, None)
        if (key := self._key_of_path.pop(path, None)) is None:
            return
        group = self._groups[key]
        member = group.members.pop(path)
        if member.lock is not None:
            unlink(Path(f"{path}.lock"))
        member.unlock()
        member.drop_claim(path)
        if member.process:
            self._key_of_process.pop(member.process, None)
        group.job.changed = True
        if not group.members:
            group.job.owned = False
        if not (group.members or (group.state and os.path.lexists(group.state))):
            del self._groups[key]

    def _touch(self, path: Path) -> None:
        if path in self._key_of_path:
            self._groups[self._key_of_path[path]].job.changed = True

    def _read_notice(self, folder: Folder, path: Path) -> None:
        with contextlib.suppress(OSError, ValueError):
            report, uid = report_files.read_untrusted(path)
            if folder.admits(uid):
                self.notices.append((report, uid))
                for group in self._groups.values():
                    group.job.changed |= not group.job.owned  # its watcher has just published
        unlink(path)

    def _sweep(self) -> None:
        """What no job's watcher will remove: dead processes' journals that cannot be read or have no watcher."""
        unowned = [path for path, key in self._key_of_path.items() if not self._groups[key].job.owned]
        for path in [*self.unreadable, *unowned]:
            with contextlib.suppress(OSError):
                if not has_owner(path) and not is_locked(Path(f"{path}.lock")) and self._has_been_dead(path):
                    remove_journal(path)
        for top in self._folders.tops.values():
            for path in (top.path / name for name in top.names if name.endswith(STATE_SUFFIX)):
                if not is_locked(path) and not _has_job(path):
                    unlink(path)
            for folder in top.walk():
                if folder.parent and not any(name.endswith(_SUFFIX) for name in folder.names):
                    remove_if_abandoned(folder.path, folder.parent.path / folder.name)

    def _has_been_dead(self, path: Path) -> bool:
        """For long enough, by sweeps. A `hangsafe run` that lives clears away its own."""
        if is_locked(path.parent / LOCK_NAME):
            return False
        now = time.monotonic()
        return now - self._dead_since.setdefault(path, now) >= KEEP_DEAD_S


def _has_job(state: Path) -> bool:
    """Whether a next watcher could have a use for it."""
    if tree := re.fullmatch(rf"{TREE_PREFIX}(\d{{1,9}})-(\d{{1,18}})", state.stem):
        return bool(Process(int(tree[1]), int(tree[2])).now())
    return os.path.lexists(state.with_suffix(""))


def _start_ticks(name: str) -> tuple[int, str]:
    ticks = name.partition("-")[2].partition("-")[0]
    return int(ticks) if ticks.isdecimal() else 0, name
