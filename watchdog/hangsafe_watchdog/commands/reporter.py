"""Watch one process for as long as it has a long wait. A job that nobody watches starts this by itself."""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path

from hangsafe._base.settings import Settings

from ..console import UserError
from ..evidence.jobs import Job
from ..evidence.journals import Journal, is_alive, remove_journal, script_in
from ..evidence.launchers import name_of
from ..evidence.locks import CLAIM_SUFFIX, is_locked, try_lock
from ..evidence.procfs import Process, descendants, own_pid
from ..evidence.state_files import state_beside
from ..respond.watcher import Watcher
from .options import add_options, settings_from


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--journal", type=Path, required=True)
    add_options(parser, "stall_after", "on_hang", "kill_after", "report_dir")


def main(arguments: argparse.Namespace) -> int:
    settings, path = settings_from(arguments), arguments.journal
    claim = Path(f"{path}{CLAIM_SUFFIX}")
    try:
        journal = Journal(path)
        if try_lock(Path(f"{path}.lock")) is None:
            return 0
    except FileNotFoundError:
        return 0  # the job has ended meanwhile
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the journal {path}: {error}", exit_code=1) from None
    if journal.process is None:
        raise UserError(f"{path} belongs to a process in another PID namespace", exit_code=1)

    job, watcher = _job_of(journal.process, journal, settings), Watcher(settings, notify=path.parent)
    # Stay long enough to see the next wait grow old, so that a loop of slow steps is reported once.
    patience = settings.stall_after / 2 + 1
    needed_at = time.monotonic()
    while time.monotonic() - needed_at < patience:
        is_claimed = is_locked(claim)  # before the look, which gives that daemon this one's reports
        journal.refresh()
        if watcher.look([job]):
            job.end()
            journal.refresh()
        if is_claimed or not journal.alive:
            break
        if journal.oldest_wait > settings.stall_after / 2:
            needed_at = time.monotonic()
        time.sleep(watcher.interval)
    if not journal.alive or not is_alive(path):
        remove_journal(path)
    elif not is_locked(claim):
        watcher.look([])  # which takes back what it has published
    return 0


def _job_of(process: Process, journal: Journal, settings: Settings) -> Job:
    journal_path = journal.path

    def processes() -> list[Process]:
        return [process, *descendants(process.pid, without=own_pid())] if process.now() else []

    def journal_paths() -> list[Path]:
        """Its loader's workers may be part of its hang. They report their own."""
        pids = {str(each.pid) for each in processes()}
        return [
            journal_path,
            *(path for path in journal_path.parent.glob("*.journal") if path.name.split("-")[0] in pids),
        ]

    command, variables = process.command(), dict(os.environ)
    name = name_of(command or script_in(journal), variables)
    job = Job(name, process, journal_paths, processes, command, variables, settings=settings, is_partial=True)
    job.state_paths = lambda: [state_beside(journal_path)]
    return job
