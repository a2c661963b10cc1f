"""A job and its processes in a line each, for `top` and the daemon's pages."""

from __future__ import annotations

from dataclasses import dataclass

from hangsafe import _native
from hangsafe._diagnosis.published import Incident
from hangsafe._diagnosis.timeline import graph_of, waits_in
from hangsafe._diagnosis.vocabulary import duration, label

from ..evidence.owners import user_name
from ..judge.job_watch import JobStatus, ProcessStatus

_URGENCY = ["deadlock", "stalled", "killed", "stopped", "slow", "waiting", "running", "exited"]
_MAX_WAITS = 8


@dataclass
class Row:
    id: str
    name: str
    pid: str
    user: str
    state: str
    cause: str
    processes: int
    steps: int
    pending: int
    oldest: str
    waits: list[str]
    incident: Incident | None = None  # the open one that gives a job its state
    rank: int | None = None
    at_fault: bool = False


def by_urgency(jobs: list[JobStatus]) -> list[JobStatus]:
    return sorted(jobs, key=lambda job: (_URGENCY.index(job.state), job.name, job.pid))


def row_of(job: JobStatus) -> Row:
    processes = [process for process in job.processes if process.state != "exited"]
    longest = max(processes, key=_oldest_wait, default=None)
    return Row(
        id=job.id,
        name=job.name,
        pid=str(job.pid) if job.pid or not longest else longest.label,
        user=user_name(job.uid),
        state=job.state,
        cause=", ".join(sorted(cause for verdict, cause in job.open if verdict == job.state)),
        processes=max(sum(process.status["alive"] for process in processes), int(job.has_root)),
        steps=max((process.status["steps"] for process in processes), default=0),
        pending=sum(process.status["pending_ops"] for process in processes if process.status["alive"]),
        oldest=_age(longest) if longest else "",
        waits=_waits(longest)[:1] if longest else [],
        incident=next((each for each in job.incidents if (each.state, each.verdict) == ("open", job.state)), None),
    )


def process_rows(job: JobStatus) -> list[Row]:
    """Those at fault first, and then by rank."""
    hangs = [each for each in job.incidents if each.state == "open"]
    rows = [
        Row(
            id=job.id,
            name=each.status["role"],
            pid=each.label,
            user="",
            state="alive" if each.state == "running" else each.state,  # "running" would belie a hung job's verdict
            cause="",
            processes=1,
            steps=each.status["steps"],
            pending=each.status["pending_ops"],
            oldest=_age(each),
            waits=_waits(each),
            rank=each.rank,
            at_fault=any(each.rank in hang.ranks or each.label == str(hang.pid) for hang in hangs),
        )
        for each in job.processes
    ]
    return sorted(rows, key=lambda row: (not row.at_fault, row.rank is None, row.rank))


def _oldest_wait(process: ProcessStatus) -> float:
    return max(process.status["oldest_waits"].values(), default=0.0)


def _age(process: ProcessStatus) -> str:
    return duration(_oldest_wait(process)) if process.status["alive"] and process.status["oldest_waits"] else ""


def _waits(process: ProcessStatus) -> list[str]:
    if not process.status["oldest_waits"]:
        return []
    try:
        snapshot = _native.read_journal(process.path)
    except (OSError, ValueError):
        return []
    if snapshot["uid"] != process.status["uid"]:  # another file has taken its name
        return []
    verb = "waits" if snapshot["alive"] else "was waiting"
    return [
        f"{label(each.node)} {verb} for {each.awaited}" + (f" at {each.node.site}" if each.node.site else "")
        for each in waits_in(graph_of(snapshot))[:_MAX_WAITS]
    ]
