"""Completes an incident's report with stacks and the environment, and gives it out."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import tempfile
import time
from pathlib import Path

from hangsafe.diagnosis import report as model
from hangsafe.diagnosis.describe import describe
from hangsafe.diagnosis.hang import Hang
from hangsafe.diagnosis.sites import Site
from hangsafe.diagnosis.text import brief

from . import stacks
from .console import show
from .environment import environment_of
from .jobs import Job
from .procfs import Process


def publish(hang: Hang, job: Job, recorded: list[Process], directory: str, over: bool) -> None:
    """`recorded` are the job's processes that have journals. `over` says that the waits have ended since."""
    pids = dict.fromkeys(node.pid for node in [*hang.roots, *hang.reached])
    involved = [process for pid in pids for process in recorded if process.pid == pid]
    others = [process for process in job.processes() if process not in involved]
    # A native stack means pausing the process, which one that is working should be spared.
    dumps = stacks.collect(involved, others, native=hang.verdict != "slow" and not over)
    _match_threads(hang, dumps.stacks, locate=not over)

    process = involved[0] if involved else job.process
    report = describe(hang, model.Job(job.name, process.pid))
    report.threads = stacks.folded(dumps.stacks)
    report.notes += dumps.notes
    if over and report.threads:
        report.notes.append("the stacks were taken after the wait had ended.")
    report.environment = environment_of(job, process)
    try:
        path = _shortest(save(report, Path(directory)))
    except OSError as error:
        path = None
        report.notes.append(f"cannot write the report into {directory}: {error.strerror}. Set --report-dir.")
    show(f"\n{brief(report, path)}\n")


def save(report: model.Report, directory: Path) -> Path:
    """Writes a file that only its owner can read, and that appears complete or not at all."""
    directory.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=directory, prefix=".", suffix=".tmp")
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            json.dump(report.to_json(), file, indent=1)
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{report.job.pid}"
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        path = next(path for name in names if not (path := directory / f"{name}.json").exists())
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    return path


def _match_threads(hang: Hang, dumps: list[model.Stack], locate: bool) -> None:
    """Gives stacks the journal's thread names, and threads outside any recorded wait the line that they are at."""
    nodes = {(node.pid, node.data.get("tid")): node for node in hang.graph.nodes.values() if not node.gone}
    for stack in dumps:
        thread = stack.threads[0]
        node = nodes.get((thread.pid, thread.tid))
        if node is None or node.kind != "thread":
            continue
        thread.name = node.name or thread.name
        if locate:
            sites = (Site(frame.file, frame.line, frame.function) for frame in stack.frames if not frame.native)
            node.seen_at = next((site for site in sites if site.is_users), None)


def _shortest(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return str(path.relative_to(Path.cwd()))
    return str(path)
