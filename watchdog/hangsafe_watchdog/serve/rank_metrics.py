"""Metrics that show a straggler: it is the rank that the others wait for, so it waits least itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, Metric

if TYPE_CHECKING:
    from ..judge.job_watch import JobStatus


def collect(jobs: list[JobStatus]) -> Iterable[Metric]:
    waited = CounterMetricFamily(
        "hangsafe_collective_wait_seconds",
        "Time that the rank has spent blocked in collectives. A straggler has least.",
        labels=["job_name", "rank"],
    )
    totals: dict[tuple[str, str], float] = {}
    for job in jobs:
        for rank, value in job.collective_waits.items():
            labels = (job.name.encode(errors="replace").decode(), str(rank))
            totals[labels] = totals.get(labels, 0.0) + value
    for labels, value in sorted(totals.items()):
        waited.add_metric(labels, value)
    return [waited]
