"""One diagnosis of a job, from a few seconds of watching. It takes no lock, writes no file and raises nothing."""

from __future__ import annotations

import time

from hangsafe._diagnosis import report as model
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
    began = time.monotonic()
    collector, graph, hang, looks = observe(job, job.stall_after * 1.5 + 1)
    if hang is None:
        return masked_report(_nothing_stuck(job, collector.journals, graph, time.monotonic() - began), job.variables)
    report = reporting.complete(hang, job, collector, False, (), looks)
    if hang.verdict == "stalled":
        report.notes.append(f"this rests on {duration(time.monotonic() - began)} of watching; --stall-after sets more.")
    return masked_report(report, job.variables)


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
    verdict, summary = "running", "Nothing looks stuck."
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
