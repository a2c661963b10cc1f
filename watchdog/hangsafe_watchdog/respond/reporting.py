"""Completes an incident's report with stacks and the environment, and gives it out."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from hangsafe._diagnosis import report as model
from hangsafe._diagnosis.comparing import ranks_apart
from hangsafe._diagnosis.describe import describe
from hangsafe._diagnosis.facts import Look
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.masking import Mask
from hangsafe._diagnosis.ranks.records import Member
from hangsafe._diagnosis.ranks.story import ranks_at_fault
from hangsafe._diagnosis.sites import Site
from hangsafe._diagnosis.text import brief
from hangsafe._diagnosis.timeline import events_before

from ..console import say, show
from ..evidence import procfs, stacks
from ..evidence.collector import Collector
from ..evidence.jobs import Job
from ..evidence.journals import Journal, Journals
from ..evidence.owners import quoting_as
from ..evidence.procfs import Process
from ..evidence.ranks.exchange import reason_for
from ..judge import saved
from . import gpu_health, report_files
from .environment import environment_of

if TYPE_CHECKING:
    from hangsafe._native import Snapshot

ON_REPORT_DEADLINE_S = 30.0
_MAX_PAUSED = 4
_MAX_ABROAD = 8


def sighting(hang: Hang, job: Job, journals: Journals) -> model.Report:
    """What can be said without touching the job's processes."""
    involved = _involved(hang, job, journals)
    process = involved[0] if involved else job.process
    main_pid = 0 if process.pid == job.process.pid else job.process.pid
    with quoting(job, journals, process):
        report = describe(hang, model.Job(job.name, process.pid, main_pid))
    if (at_fault := ranks_at_fault(hang)) and all(member.host for member in at_fault):
        report.job = model.Job(job.name, job.process.pid)  # it is held up in no process of this host
    pids = {node.pid for node in hang.reached}
    concerned = [journal for journal in journals if journal.pid in pids]
    report.events = events_before(hang.graph, hang.reached, _snapshots(concerned[: stacks.MAX_PROCESSES]))
    for journal in concerned:
        if journal.state == "stopped":
            report.notes.append(f"pid {journal.label} is stopped by a signal or a debugger.")
    report.environment = environment_of(job, process)
    return report


def complete(
    hang: Hang, job: Job, collector: Collector, over: bool, spared: Container[int], looks: list[Look]
) -> model.Report:
    """`over` says that the waits have ended since. The `spared` pids are not paused for their native stacks."""
    journals = collector.journals
    involved = _involved(hang, job, journals)
    if over and hang.graph.stacks:
        dumps, late = stacks.Dumps(hang.graph.stacks), False
    else:
        # A native stack means pausing the process, which one that is working should be spared.
        paused = (
            []
            if over or hang.verdict == "slow"
            else [each for each in involved if each.pid not in spared][:_MAX_PAUSED]
        )
        dumps, late = take_stacks(job, journals, involved, paused), over
    _match_threads(hang, dumps.stacks, locate=not late)

    report = sighting(hang, job, journals)
    _add_ranks(hang, collector, dumps)
    ranks = {node.pid: node.facts["member"].rank for node in hang.reached if node.pid and "member" in node.facts}
    if not late and (apart := ranks_apart(dumps.stacks, ranks, in_libraries_only=True)):
        report.summary += f" {apart}"
    report.threads = stacks.folded(dumps.stacks)
    report.notes += dumps.notes
    report.facts = saved.packed(looks, job.stall_after, job.settings.kill_after, Mask(job.variables))
    if looks and not report.facts:
        report.notes.append("the facts that this was judged from are too many to be kept with it.")
    if late and report.threads:
        report.notes.append("the stacks were taken after the wait had ended.")
    if hang.verdict == "stalled" and _concerns_a_gpu(hang, involved):
        health = gpu_health.collect()
        report.notes.append(health.advice)
        if health.facts:
            report.environment["gpus"] = health.facts
    return report


def _add_ranks(hang: Hang, collector: Collector, dumps: stacks.Dumps) -> None:
    """Says whose each stack is, fetches those of the ranks at fault on other hosts, and puts those at fault first."""
    at_fault = ranks_at_fault(hang)
    ranks = {member.pid: member.rank for member in [*collector.ranks(), *at_fault] if member.size > 1}
    for thread in (thread for stack in dumps.stacks for thread in stack.threads):
        thread.rank = ranks.get(thread.pid)

    def fetch(member: Member) -> None:
        try:
            dumps.stacks.extend(collector.hosts.stacks(member))
        except (OSError, ValueError) as error:
            dumps.notes.append(f"no stacks for rank {member.rank} on {member.host}: {reason_for(error)}.")

    with ThreadPoolExecutor(_MAX_ABROAD) as pool:
        list(pool.map(fetch, [member for member in at_fault if member.host and member.running][:_MAX_ABROAD]))
    blamed = {member.rank for member in at_fault}
    dumps.stacks.sort(key=lambda stack: stack.threads[0].rank not in blamed)


def only_in_collectives(hang: Hang) -> set[int]:
    """The pids whose whole part in the hang is a recorded collective.

    Their native frames would only show the library that waits, and py-spy takes a second to read PyTorch's symbols.
    """
    threads = [node for node in hang.reached if node.kind == "thread"]
    others = {node.pid for node in threads if not (node.wait and node.wait["kind"] == "collective")}
    return {node.pid for node in threads} - others


def take_stacks(job: Job, journals: Journals, involved: list[Process], paused: list[Process]) -> stacks.Dumps:
    others = [process for process in job.processes() if process not in involved]
    dumps = stacks.collect(involved, others, paused)
    missing = {process.pid for process in involved} - {stack.threads[0].pid for stack in dumps.stacks}
    asked = [journal for journal in journals if journal.pid in missing][: stacks.MAX_PROCESSES]
    if asked:
        with ThreadPoolExecutor(len(asked)) as pool:
            inside = [stack for taken in pool.map(Journal.stacks, asked) for stack in taken]
        if inside:
            dumps.stacks += inside
            dumps.notes.append("where py-spy gave none, the stacks come from inside the job, without native frames.")
    return dumps


def publish(report: model.Report, job: Job) -> Path | None:
    """Returns the file, if one could be written."""
    directory = job.settings.report_dir
    try:
        path = report_files.save(report, Path(directory), job.uid)
    except OSError as error:
        path = None
        report.notes.append(f"cannot write the report into {directory}: {error.strerror}. Set --report-dir.")
    show(f"\n{brief(report, _shortest(path) if path else None)}\n")
    return path


def run_on_report(command: str, path: Path) -> None:
    """The path is an argument, never part of the shell's text. The job's stdin and stdout are not the command's."""
    try:
        pid = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", f'{command.rstrip()} "$@"', "sh", str(path)],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), (os.POSIX_SPAWN_DUP2, 2, 1)],
            setsid=True,
            setsigmask=(),
            setsigdef=[signal.SIGPIPE],
        )
    except OSError as error:
        say(f"cannot start the --on-report command: {error.strerror}")
        return
    deadline = time.monotonic() + ON_REPORT_DEADLINE_S
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            say(f"the --on-report command was ended after {ON_REPORT_DEADLINE_S:g} s")
            return
        time.sleep(0.02)
    if exit_code := os.waitstatus_to_exitcode(ended[1]):
        say(f"the --on-report command failed with exit code {exit_code}")


def quoting(job: Job, journals: Journals, process: Process) -> contextlib.AbstractContextManager[None]:
    """The files that a journal names are read only as its owner could read them."""
    owners = {journal.status["uid"] for journal in journals} - {os.geteuid()}
    contained = any(journal.contained for journal in journals)
    if os.geteuid() != 0 and not job.discovered:
        return contextlib.nullcontext()
    return quoting_as(max(owners, default=job.uid), process, contained)


def _involved(hang: Hang, job: Job, journals: Journals) -> list[Process]:
    """A pid in the graph counts only if it is known to be this job's."""
    known = {process.pid: process for process in job.processes()}
    known |= {journal.pid: journal.process for journal in journals if journal.process}
    known = {pid: process for pid, process in known.items() if job.may_inspect(process)}
    # The node of a thread that a fork left behind may come from any of the children.
    roots = [(hang.reached[root] or root) if root.gone and root.kind == "thread" else root for root in hang.roots]
    return [known[pid] for pid in dict.fromkeys(node.pid for node in [*roots, *hang.reached]) if pid in known]


def _snapshots(journals: list[Journal]) -> Iterator[Snapshot]:
    for journal in journals:
        with contextlib.suppress(OSError, ValueError):
            snapshot = journal.reader.snapshot()
            snapshot["pid"] = journal.pid
            yield snapshot


def _concerns_a_gpu(hang: Hang, involved: list[Process]) -> bool:
    if any(node.kind in ("stream", "gpu") for node in hang.reached):
        return True
    in_collective = any(node.kind == "collective" for node in hang.reached)
    return in_collective and any("/dev/nvidia" in procfs.read(process.pid, "maps") for process in involved[:1])


def _match_threads(hang: Hang, dumps: list[model.Stack], locate: bool) -> None:
    """Gives stacks the journal's thread names, and threads outside any recorded wait the line that they are at."""
    threads = [node for node in hang.graph.nodes.values() if node.kind == "thread" and not node.gone]
    nodes = {(node.pid, node.data.get("tid")): node for node in threads}
    for stack in dumps:
        thread = stack.threads[0]
        if (node := nodes.get((thread.pid, thread.tid))) is None:
            continue
        thread.name = node.name or thread.name
        if locate and node.seen_at is None:
            sites = (Site(frame.file, frame.line, frame.function) for frame in stack.frames if not frame.native)
            node.seen_at = next((site for site in sites if site.is_users), None)


def _shortest(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return str(path.relative_to(Path.cwd()))
    return str(path)
