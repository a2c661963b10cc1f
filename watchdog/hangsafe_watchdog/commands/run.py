"""Run a command, and report the hangs in its process tree. Exits as the command did, or with 124 after a kill."""

from __future__ import annotations

import argparse
import contextlib
import os

from hangsafe.diagnosis.describe import job_name
from hangsafe.settings import Settings

from ..console import UserError, say
from ..jobs import Job
from ..options import add_options, as_variables, settings_from
from ..run_folder import RunFolder
from ..supervisor import Supervisor, exit_like
from ..watcher import Watcher

HANG_EXIT_CODE = 124


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hangsafe run [OPTIONS] -- COMMAND..."
    add_options(parser, "stall_after", "on_hang", "kill_after", "restarts", "report_dir", "listen")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise UserError("no command to run; try `hangsafe run -- python train.py`")
    if settings.restarts and settings.on_hang != "kill":
        raise UserError("--restarts starts a job again after it was killed for a hang, so it needs --on-hang kill")

    with contextlib.closing(Supervisor()) as supervisor, contextlib.closing(RunFolder(settings.journal_dir)) as folder:
        watcher = Watcher(settings)
        if settings.listen:
            from ..server import serve  # prometheus-client is slow to import

            say(f"metrics at {serve(settings.listen, watcher)}/metrics")
        variables = _job_variables(settings, folder)
        process = supervisor.start(command, variables)
        job = Job(job_name(command), process, folder.journal_paths, supervisor.processes, command, variables)
        exit_code = _supervise(job, supervisor, watcher, folder, settings.restarts)
    return exit_like(exit_code)


def _job_variables(settings: Settings, folder: RunFolder) -> dict[str, str]:
    # These two are this watcher's alone: a `hangsafe run` inside the job must not take the port or restart too.
    inherited = {name: value for name, value in os.environ.items() if name not in as_variables(listen=0, restarts=0)}
    return inherited | as_variables(
        stall_after=settings.stall_after,
        on_hang=settings.on_hang,
        kill_after=settings.kill_after,
        report_dir=settings.report_dir,
        journal_dir=folder.path,
        watcher=folder.lock_path,
    )


def _supervise(job: Job, supervisor: Supervisor, watcher: Watcher, folder: RunFolder, restarts: int) -> int:
    restarted = 0
    while True:
        exit_code = supervisor.wait(watcher.interval)
        doomed = watcher.look([job])  # after the exit too: the job may have left an incident behind
        if not doomed:
            if exit_code is not None:
                return exit_code
            continue
        survivors = job.end()
        supervisor.wait(0)
        if survivors or restarted == restarts or supervisor.told_to_end:
            return HANG_EXIT_CODE
        restarted += 1
        say(f"starting {job.name} again (restart {restarted} of {restarts})")
        watcher.look([job])  # closes the old incidents
        folder.remove_dead_journals()
        job.process = supervisor.start(job.command, job.variables)
