"""One diagnosis of a job, from a few seconds of watching. It takes no lock, writes no file and raises nothing."""

from __future__ import annotations

import time

from hangsafe._base import marks
from hangsafe._diagnosis import report as model
from hangsafe._diagnosis.describe import timestamp
from hangsafe._diagnosis.graph import Graph
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.timeline import waits_in
from hangsafe._diagnosis.vocabulary import duration, label

from ..evidence import stacks
from ..evidence.jobs import Job
from ..judge.job_watch import JobWatch
from . import reporting
from .environment import environment_of
from .incidents import IncidentLog

_ORDER = ["deadlock", "stalled", "slow"]


class _NoAlarms:
    """A pending alarm excuses a wait, since its handler may end it. A test's timeout is no such excuse."""

    def oldest_wait(self) -> float:
        return 0.0

    def add_to(self, graph: Graph) -> None:
        for node in graph.nodes.values():
            if node.data.get("detail") == marks.mark(marks.ALARM):
                node.data["detail"] = marks.mark(marks.OPEN)


def observe(job: Job, seconds: float, alarms_excuse: bool = True) -> tuple[JobWatch, Hang | None]:
    """The gravest hang that shows within `seconds`."""
    watch = JobWatch(job, IncidentLog())
    if not alarms_excuse:
        watch.sources.insert(1, _NoAlarms())  # between the journals' nodes and the sources that interpret them
    deadline = 0.0
    while True:
        watch.journals.refresh(job.journal_paths())
        for source in watch.sources:
            source.oldest_wait()  # which is when some take their samples
        graph = watch.graph()
        findings = watch.judge.observe(graph.data())
        deadline = deadline or time.monotonic() + seconds  # from the first look, which is the slowest
        gravest = min(findings, key=lambda finding: _ORDER.index(finding["verdict"]), default=None)
        if time.monotonic() > deadline or not job.process.now() or (gravest and gravest["verdict"] != "slow"):
            return watch, Hang.found(gravest, graph) if gravest else None
        time.sleep(min(job.stall_after / 8, 0.25))


def diagnose(job: Job) -> model.Report:
    began = time.monotonic()
    watch, hang = observe(job, job.stall_after * 1.5 + 1)
    if hang is None:
        return _nothing_stuck(watch, time.monotonic() - began)
    report = reporting.complete(hang, job, watch.journals, over=False)
    if hang.verdict == "stalled":
        report.notes.append(f"this rests on {duration(time.monotonic() - began)} of watching; --stall-after sets more.")
    return report


def diagnose_own(job: Job, seconds: float, alarms_excuse: bool) -> model.Report:
    """The same for the calling process. It is quick, because it takes no stacks."""
    watch, hang = observe(job, seconds, alarms_excuse)
    if hang is None:
        summary = "Nothing was seen to be stuck." + (_longest_wait(watch) or " No thread was in a wait.")
        return model.Report("running", summary, model.Cause("none"), timestamp())
    return reporting.sighting(hang, job, watch.journals)


def _longest_wait(watch: JobWatch) -> str:
    for longest in waits_in(watch.graph())[:1]:
        where = f" at {longest.node.site}" if longest.node.site else ""
        return f" {label(longest.node)} has waited {duration(longest.seconds)} for {longest.awaited}{where}."
    return ""


def _nothing_stuck(watch: JobWatch, seconds: float) -> model.Report:
    job, now = watch.job, watch.job.process.now()
    verdict, summary = "running", "Nothing looks stuck."
    if now is None:
        verdict, summary = "exited", "The process ended while it was being watched."
    elif now.state in "Tt":
        verdict, summary = "stopped", "The process is stopped by a signal or a debugger."
    else:
        summary += _longest_wait(watch)
    hint = f"if no debugger has it, resume it with `kill -CONT {job.process.pid}`." if verdict == "stopped" else ""
    identity = model.Job(job.name, job.process.pid)
    report = model.Report(verdict, summary, model.Cause("none", hint), timestamp(), round(seconds, 3), identity)
    involved = [journal.process for journal in watch.journals if journal.process and journal.alive] or [job.process]
    dumps = reporting.take_stacks(job, watch.journals, involved, paused=[])
    report.threads, report.notes = stacks.folded(dumps.stacks), dumps.notes
    report.environment = environment_of(job, job.process)
    return report
