"""Run a command, and report the hangs in its process tree. Exits as the command did, or with 124 after a kill."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hangsafe._base.injection import job_variables
from hangsafe._base.settings import TRACER, Settings

from ..console import UserError, say
from ..evidence.jobs import Job
from ..evidence.launchers import job_key, name_of
from ..evidence.procfs import Process, own_pid, own_pid_namespace
from ..evidence.recorders import recorder_variables
from ..evidence.run_folder import RunFolder
from ..evidence.state_files import RUN_STATE
from ..evidence.trees import journal_processes, with_descendants
from ..respond.supervisor import Supervisor, exit_like
from ..respond.watcher import Watcher
from . import peers
from .options import add_options, add_server_options, as_variables, settings_from, token_from

HANG_EXIT_CODE = 124


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hangsafe run [OPTIONS] -- COMMAND..."
    add_options(parser, "stall_after", "on_hang", "kill_after", "restarts", "report_dir", "on_report", "listen")
    add_server_options(parser)
    peers.configure(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise UserError("no command to run; try `hangsafe run -- python train.py`")
    if settings.restarts and settings.on_hang != "kill":
        raise UserError("--restarts starts a job again after it was killed for a hang, so it needs --on-hang kill")
    if arguments.kill_after and arguments.on_hang is None and settings.on_hang != "kill":
        say("--kill-after does nothing without --on-hang kill, so a stalled job will run on")
    token = token_from(arguments, settings)

    with (
        contextlib.closing(Supervisor()) as supervisor,
        contextlib.closing(RunFolder(settings.journal_dir, job_key(os.environ, own_pid()))) as folder,
    ):
        watcher = Watcher(settings, notify=Path(settings.journal_dir))
        peers.start(arguments, token)

        def serve() -> None:
            if settings.listen:
                from ..serve.server import serve  # prometheus-client is slow to import

                say(f"metrics at {serve(settings.listen, watcher, token)}/metrics")

        def processes() -> list[Process]:
            others = with_descendants(journal_processes(folder.journal_paths())) if folder.shared else []
            return list(dict.fromkeys([*supervisor.processes(), *others]))

        if leading := folder.lead():
            serve()
        variables = _job_variables(settings, folder)
        process = supervisor.start(command, variables)
        name = name_of(command, variables)
        job = Job(name, process, folder.journal_paths, processes, command, variables, leading, settings)
        job.ranks, job.state_paths = folder.shared, lambda: [folder.path / RUN_STATE]
        exit_code = _supervise(job, supervisor, watcher, folder, serve)
    return exit_like(exit_code)


def _job_variables(settings: Settings, folder: RunFolder) -> dict[str, str]:
    # These are this watcher's alone: a `hangsafe run` inside the job must not take the port or restart too.
    ours = as_variables(listen=0, restarts=0, token=0)
    variables = {name: value for name, value in os.environ.items() if name not in ours}
    variables |= as_variables(
        stall_after=settings.stall_after,
        on_hang=settings.on_hang,
        kill_after=settings.kill_after,
        report_dir=settings.report_dir,
        journal_dir=folder.path,
        watcher=folder.lock_path,
    )
    variables[TRACER] = f"{os.getpid()} {own_pid_namespace()}"
    if settings.on_report:
        variables |= as_variables(on_report=settings.on_report)
    variables = job_variables(variables)
    if variables.get("HANGSAFE_WATCH") == "1":
        variables |= recorder_variables(folder.path, settings, variables)
    return variables


def _supervise(job: Job, supervisor: Supervisor, watcher: Watcher, folder: RunFolder, serve: Callable[[], None]) -> int:
    restarts, restarted = job.settings.restarts, 0
    while True:
        exit_code = supervisor.wait(watcher.interval)
        if not job.owned and folder.lead():
            job.owned = True
            try:
                serve()
            except UserError as error:
                say(str(error))
        doomed = bool(watcher.look([job]))  # after the exit too: the job may have left an incident behind
        if folder.shared:
            folder.doom(watcher.doomed_pids)
            pids = folder.doomed_pids()
            doomed = bool(pids) and any(process.pid in pids for process in [job.process, *supervisor.processes()])
        if not doomed:
            if exit_code is not None:
                return exit_code
            continue
        survivors = replace(job, processes=supervisor.processes).end()
        supervisor.wait(0)
        if survivors or restarted == restarts or supervisor.told_to_end:
            return HANG_EXIT_CODE
        restarted += 1
        say(f"starting {job.name} again (restart {restarted} of {restarts})")
        watcher.look([job])  # closes the old incidents
        folder.remove_dead_journals()
        job.process = supervisor.start(job.command, job.variables)
