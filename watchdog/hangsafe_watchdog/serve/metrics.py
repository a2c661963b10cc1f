"""Prometheus metrics. A scrape reads only the watcher's last look, so a stuck job cannot hold it up."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from hangsafe import _native

from ..evidence.journals import age
from ..evidence.launchers import LABELS, MAX_NAME
from ..judge.job_watch import JobStatus, ProcessStatus
from ..respond.incidents import LINGER_S, MAX_SERIES
from ..respond.watcher import Watcher
from . import rank_metrics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_KINDS = 24

_PROCESS = ["job_name", "pid"]
_INCIDENT = ["job_name", "verdict", "cause"]
# These have series from the start, so that a rate over the first wait is right.
_CORE_KINDS = ["var", "stream"]
_BOUNDS = [floatToGoString(bound) for bound in (*_native.WAIT_BUCKETS, float("inf"))]


class Metrics:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._own_process = ProcessCollector(registry=None)
        self._prefixes: dict[tuple[str, str, str], list[str]] = {}

    def text(self) -> bytes:
        jobs = self._watcher.statuses
        processes = _processes(jobs)
        families = [
            *_process_metrics(jobs, processes),
            *_incident_metrics(jobs, self._watcher),
            _job_info(jobs),
            *rank_metrics.collect(jobs),
            *_own_metrics(self._watcher),
            *self._own_process.collect(),
        ]
        return _exposition(families) + self._histograms(processes)

    def _histograms(self, processes: dict[tuple[str, str], ProcessStatus]) -> bytes:
        """Most of a scrape's lines. prometheus-client writes each one's name and labels once, and those are kept."""
        lines, prefixes = [_exposition([_durations()]).decode()], {}
        for (name, pid), process in processes.items():
            for kind, original in _kinds(process).items():
                labels = (name, pid, kind)
                prefixes[labels] = self._prefixes.get(labels) or _histogram_prefixes(labels)
                histogram = process.status["wait_durations"].get(original)
                counts = list(accumulate(histogram["counts"])) if histogram else [0] * len(_BOUNDS)
                values = [*counts, counts[-1], histogram["seconds"] if histogram else 0]
                lines += [f"{prefix} {float(value)}\n" for prefix, value in zip(prefixes[labels], values, strict=True)]
        self._prefixes = prefixes
        return "".join(lines).encode()


class _Fixed(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _exposition(families: list[Metric]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Fixed(families))
    return generate_latest(registry)


def _durations() -> HistogramMetricFamily:
    return HistogramMetricFamily(
        "hangsafe_wait_duration_seconds", "How long finished waits took.", labels=[*_PROCESS, "kind"]
    )


def _histogram_prefixes(labels: tuple[str, str, str]) -> list[str]:
    """For the buckets, the count and the sum."""
    family = _durations()
    family.add_metric(labels, [(bound, 0) for bound in _BOUNDS], 0)
    lines = _exposition([family]).decode().split("\n")
    return [line.rpartition(" ")[0] for line in lines if line and not line.startswith("#")]


def _processes(jobs: list[JobStatus]) -> dict[tuple[str, str], ProcessStatus]:
    """By their labels. Where a pid has come round again, the later process counts."""
    found = [((_label(job.name), process.label), process) for job in jobs for process in job.processes]
    return dict(sorted(found, key=lambda pair: pair[1].status["started_ns"]))


def _kinds(process: ProcessStatus) -> dict[str, str]:
    """From each label to the kind as the journal has it."""
    status = process.status
    kinds = [*_CORE_KINDS, *status["oldest_waits"], *status["wait_durations"]] if status["alive"] else []
    return {_label(kind): kind for kind in list(dict.fromkeys(kinds))[:MAX_KINDS]}


def _process_metrics(jobs: list[JobStatus], processes: dict[tuple[str, str], ProcessStatus]) -> Iterable[Metric]:
    up = GaugeMetricFamily("hangsafe_process_up", "Whether the process is alive.", labels=_PROCESS)
    stopped = GaugeMetricFamily(
        "hangsafe_process_stopped", "Whether a signal or a debugger has stopped the process.", labels=_PROCESS
    )
    pending = GaugeMetricFamily("hangsafe_pending_ops", "Ops pushed and not yet finished.", labels=_PROCESS)
    steps = CounterMetricFamily("hangsafe_steps", "Optimizer steps.", labels=_PROCESS)
    oldest = GaugeMetricFamily(
        "hangsafe_oldest_wait_seconds", "Age of the oldest wait that is going on, or 0.", labels=[*_PROCESS, "kind"]
    )
    work = GaugeMetricFamily(
        "hangsafe_oldest_work_seconds", "Age of the oldest open piece of work, or 0.", labels=_PROCESS
    )
    since_step = GaugeMetricFamily("hangsafe_seconds_since_step", "Time since the last step.", labels=_PROCESS)
    longest_gap = GaugeMetricFamily(
        "hangsafe_longest_step_gap_seconds", "Longest time between two steps so far.", labels=_PROCESS
    )
    for labels in {(_label(job.name), str(job.pid)) for job in jobs if job.has_root and job.pid} - processes.keys():
        up.add_metric(labels, 1)
    for labels, process in processes.items():
        if process.state == "exited":
            continue
        status = process.status
        up.add_metric(labels, status["alive"])
        if status["alive"]:
            stopped.add_metric(labels, process.state == "stopped")
            pending.add_metric(labels, status["pending_ops"])
            steps.add_metric(labels, status["steps"])
            work.add_metric(labels, age(status, "oldest_work_ns"))
        if status["alive"] and status["last_step_ns"]:
            since_step.add_metric(labels, age(status, "last_step_ns"))
            longest_gap.add_metric(labels, status["longest_step_gap_ns"] / 1e9)
        for kind, original in _kinds(process).items():
            oldest.add_metric([*labels, kind], status["oldest_waits"].get(original, 0.0))
    return up, stopped, pending, steps, oldest, work, since_step, longest_gap


def _incident_metrics(jobs: list[JobStatus], watcher: Watcher) -> Iterable[Metric]:
    hung = GaugeMetricFamily("hangsafe_hung", "Whether the job is deadlocked or stalled now.", labels=_INCIDENT)
    open_now = {(_label(job.name), *key) for job in jobs for key in job.open}
    for labels in sorted({(_label(job.name), each.verdict, each.cause) for job in jobs for each in job.incidents}):
        if labels[1] in ("deadlock", "stalled"):
            hung.add_metric(labels, labels in open_now)

    incidents = CounterMetricFamily("hangsafe_incidents", "Incidents reported.", labels=_INCIDENT)
    totals: Counter[tuple[str, str, str]] = Counter()
    for count in watcher.incidents.counts():
        totals[_label(count.name), count.verdict, count.cause] += count.count
    for labels, total in sorted(totals.items()):
        incidents.add_metric(labels, total)

    times = GaugeMetricFamily(
        "hangsafe_incident_timestamp_seconds",
        "When an open or recent incident was reported. Its report is at /incident?id=INCIDENT.",
        labels=[*_INCIDENT, "incident", "job_id", *LABELS],
    )
    now = time.time()
    recent = [each for each in watcher.incidents.records() if each.incident.state == "open" or now - each.at < LINGER_S]
    for record in {each.incident.id: each for each in recent[:MAX_SERIES] if each.is_whole}.values():
        incident = record.incident
        known_as = [_label(record.name), incident.verdict, incident.cause, incident.id, record.job_id]
        times.add_metric([*known_as, *_scheduler_labels(record.labels)], record.at)
    return hung, incidents, times


def _job_info(jobs: list[JobStatus]) -> Metric:
    info = GaugeMetricFamily(
        "hangsafe_job_info", "What Slurm or Kubernetes knows the job by.", labels=[*_PROCESS, "job_id", *LABELS]
    )
    for job in {job.id: job for job in jobs}.values():
        info.add_metric([_label(job.name), str(job.pid), job.id, *_scheduler_labels(job.about.labels)], 1)
    return info


def _scheduler_labels(labels: dict[str, str]) -> list[str]:
    return [_label(labels.get(name, "")[:MAX_NAME]) for name in LABELS]


def _own_metrics(watcher: Watcher) -> Iterator[Metric]:
    yield GaugeMetricFamily("hangsafe_watcher_jobs", "Jobs being watched.", len(watcher.statuses))
    yield GaugeMetricFamily(
        "hangsafe_watcher_look_age_seconds", "Since the watcher's last round.", time.monotonic() - watcher.looked_at
    )
    yield GaugeMetricFamily(
        "hangsafe_watcher_unreadable_journals", "Journals that are corrupt or too new.", watcher.unreadable_journals
    )
    yield CounterMetricFamily("hangsafe_watcher_errors", "Internal errors and reports not written.", watcher.errors)


def _label(text: str) -> str:
    """A file name need not be UTF-8, but a label must."""
    return text.encode(errors="replace").decode()
