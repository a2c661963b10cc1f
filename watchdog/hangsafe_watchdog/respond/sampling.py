"""One diagnosis of a job, from a few seconds of watching. It takes no lock, writes no file and raises nothing."""

from __future__ import annotations

import time

from hangsafe._diagnosis import report as model
from hangsafe._diagnosis.comparing import ranks_apart, sat_still
from hangsafe._diagnosis.describe import timestamp
from hangsafe._diagnosis.facts import Look, Wanted
from hangsafe._diagnosis.graph import Graph
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.masking import masked_report
from hangsafe._diagnosis.timeline import waits_in
from hangsafe._diagnosis.vocabulary import duration, label

from ..evidence import stacks
from ..evidence.collector import Collector
from ..evidence.jobs import Job
from ..evidence.journals import Journals
from ..judge.policy import Policy
from ..judge.saved import Series
from . import reporting
from .environment import environment_of

_ORDER = ["deadlock", "stalled", "slow"]
_NOTHING_STUCK = "Nothing looks stuck."
_UNRECORDED = (
    " The job was not started under `hangsafe run`, so its locks, queues, requests and asyncio tasks are not recorded, "
    "and one that is stuck looks like one that is idle."
)


def observe(job: Job, seconds: float, time_limit: str = "") -> tuple[Collector, Graph, Hang | None, list[Look]]:
    """The gravest hang that shows within `seconds`, with the last graph and the facts."""
    collector, policy, series = Collector(job), Policy(job.stall_after, job.settings.kill_after, time_limit), Series()
    wanted, deadline = Wanted(), 0.0
    while True:
        collector.refresh()
        series.add(look := collector.look(wanted, whole=True))
        judgement = policy.judge(look)
        wanted, graph = judgement.wanted, judgement.graph
        deadline = deadline or time.monotonic() + seconds  # from the first look, which is the slowest
        gravest = min(judgement.findings, key=lambda finding: _ORDER.index(finding["verdict"]), default=None)
        if time.monotonic() > deadline or not job.process.now() or (gravest and gravest["verdict"] != "slow"):
            return collector, graph, Hang.found(gravest, graph) if gravest else None, series.looks()
        time.sleep(min(job.stall_after / 8, 0.25))


def diagnose(job: Job) -> model.Report:
    began, first_stacks = time.monotonic(), stacks.collect([], job.processes(), []).stacks
    collector, graph, hang, looks = observe(job, job.stall_after * 1.5 + 1)
    seconds = time.monotonic() - began
    if hang is None:
        report = _nothing_stuck(job, collector.journals, graph, seconds)
    else:
        report = reporting.complete(hang, job, collector, False, (), looks)
    if hang and hang.verdict == "stalled":
        report.notes.append(f"this rests on {duration(seconds)} of watching; --stall-after sets more.")
    if not any(each.has_agent for each in looks[-1].recordings) and report.verdict != "exited":
        with reporting.quoting(job, collector.journals, job.process):
            _add_what_stacks_say(report, first_stacks, looks[-1])
    return masked_report(report, job.variables)


def _add_what_stacks_say(report: model.Report, before: list[model.Stack], look: Look) -> None:
    after = [model.Stack([thread], stack.frames) for stack in report.threads for thread in stack.threads]
    told = {link.site for link in report.chain}
    report.chain += [link for link in sat_still(before, after) if link.site not in told]
    if report.verdict in ("running", "slow"):
        report.summary = report.summary.replace(_NOTHING_STUCK, "No hang can be seen from outside.") + _UNRECORDED
        report.cause.hint = "read the lines at which threads sat still, and start the job under `hangsafe run`."
    ranks = {each.pid: each.rank[0] for each in look.processes if each.rank and each.role != "worker"}
    report.summary = f"{report.summary} {ranks_apart(after, ranks)}".rstrip()


def diagnose_own(job: Job, seconds: float, time_limit: str) -> model.Report:
    """The same for the calling process. It is quick, because it takes no stacks."""
    collector, graph, hang, _ = observe(job, seconds, time_limit)
    if hang is None:
        summary = "Nothing was seen to be stuck." + (_longest_wait(graph) or " No thread was in a wait.")
        return model.Report("running", summary, model.Cause("none"), timestamp())
    return masked_report(reporting.sighting(hang, job, collector.journals), job.variables)


def _longest_wait(graph: Graph) -> str:
    for longest in waits_in(graph)[:1]:
        where = f" at {longest.node.site}" if longest.node.site else ""
        return f" {label(longest.node)} has waited {duration(longest.seconds)} for {longest.awaited}{where}."
    return ""


def _nothing_stuck(job: Job, journals: Journals, graph: Graph, seconds: float) -> model.Report:
    now = job.process.now()
    verdict, summary = "running", _NOTHING_STUCK
    if now is None:
        verdict, summary = "exited", "The process ended while it was being watched."
    elif now.state in "Tt":
        verdict, summary = "stopped", "The process is stopped by a signal or a debugger."
    else:
        summary += _longest_wait(graph)
    hint = f"if no debugger has it, resume it with `kill -CONT {job.process.pid}`." if verdict == "stopped" else ""
    identity = model.Job(job.name, job.process.pid)
    report = model.Report(verdict, summary, model.Cause("none", hint), timestamp(), round(seconds, 3), identity)
    involved = [journal.process for journal in journals if journal.process and journal.alive] or [job.process]
    dumps = reporting.take_stacks(job, journals, involved, paused=[])
    report.threads, report.notes = stacks.folded(dumps.stacks), dumps.notes
    report.environment = environment_of(job, job.process)
    return report
