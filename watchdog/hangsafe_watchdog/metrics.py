"""Prometheus metrics. A scrape reads only the watcher's last look, so a stuck job cannot hold it up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from hangsafe import _native

from .watcher import JobStatus, Watcher

if TYPE_CHECKING:
    from hangsafe._native import Histogram

_PROCESS = ["job_name", "pid"]
_INCIDENT = ["job_name", "verdict", "cause"]
# These have series from the start, so that a rate over the first wait is right.
_CORE_KINDS = ["var", "stream"]


class WatcherCollector(Collector):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def collect(self) -> Iterator[Metric]:
        jobs = self._watcher.statuses
        yield from _process_metrics(jobs)
        yield from _incident_metrics(jobs)


def _process_metrics(jobs: list[JobStatus]) -> Iterable[Metric]:
    up = GaugeMetricFamily("hangsafe_process_up", "Whether the process is alive.", labels=_PROCESS)
    pending = GaugeMetricFamily("hangsafe_pending_ops", "Ops pushed and not yet finished.", labels=_PROCESS)
    steps = CounterMetricFamily("hangsafe_steps", "Optimizer steps.", labels=_PROCESS)
    oldest = GaugeMetricFamily(
        "hangsafe_oldest_wait_seconds", "Age of the oldest wait that is going on, or 0.", labels=[*_PROCESS, "kind"]
    )
    durations = HistogramMetricFamily(
        "hangsafe_wait_duration_seconds", "How long finished waits took.", labels=[*_PROCESS, "kind"]
    )
    for job in jobs:
        # A process that has called exec has two journals, and the later one counts.
        by_pid = {status["pid"]: status for status in sorted(job.processes, key=lambda status: status["started_ns"])}
        if job.pid not in by_pid:
            up.add_metric([_label(job.name), str(job.pid)], 1)
        for pid, status in by_pid.items():
            labels = [_label(job.name), str(pid)]
            up.add_metric(labels, status["alive"])
            if not status["alive"]:
                continue
            pending.add_metric(labels, status["pending_ops"])
            steps.add_metric(labels, status["steps"])
            for kind in dict.fromkeys([*_CORE_KINDS, *status["oldest_waits"], *status["wait_durations"]]):
                oldest.add_metric([*labels, _label(kind)], status["oldest_waits"].get(kind, 0.0))
                durations.add_metric([*labels, _label(kind)], *_buckets(status["wait_durations"].get(kind)))
    return up, pending, steps, oldest, durations


def _incident_metrics(jobs: list[JobStatus]) -> Iterable[Metric]:
    hung = GaugeMetricFamily("hangsafe_hung", "Whether the job is deadlocked or stalled now.", labels=_INCIDENT)
    incidents = CounterMetricFamily("hangsafe_incidents", "Incidents reported.", labels=_INCIDENT)
    totals: Counter[tuple[str, str, str]] = Counter()
    for job in jobs:
        totals.update({(_label(job.name), *key): count for key, count in job.incidents.items()})
    open_now = {(_label(job.name), *key) for job in jobs for key in job.hung}
    for labels in sorted(totals.keys() | open_now):
        incidents.add_metric(labels, totals[labels])
        if labels[1] != "slow":
            hung.add_metric(labels, labels in open_now)
    return hung, incidents


def _buckets(histogram: Histogram | None) -> tuple[list[tuple[str, float]], float]:
    bounds = [floatToGoString(bound) for bound in (*_native.WAIT_BUCKETS, float("inf"))]
    counts = histogram["counts"] if histogram else [0] * len(bounds)
    return list(zip(bounds, accumulate(counts), strict=True)), histogram["seconds"] if histogram else 0.0


def _label(text: str) -> str:
    """A file name need not be UTF-8, but a label must."""
    return text.encode(errors="replace").decode()
