"""Runs a saved schedule again."""

from __future__ import annotations

import threading
import time

from hangsafe._diagnosis.schedule import Schedule

from ..repro.trial import Outcome
from .findings import replay_of, strayed, with_schedule
from .watched import Watch, Watched, watch


def outcome_of(watching: Watch, schedule: Schedule, cancelled: threading.Event | None = None) -> Watched:
    """It has a report only if the program hung. A verdict milder than `stalled` counts as it did for the finding."""
    seen = watching.outcome(cancelled)
    if seen.report and seen.run and not seen.is_hung:
        if not (seen.run.is_certain or seen.run.end == schedule.ending == "endless"):
            return watching.outcome(cancelled, settles=False)
    return seen


def as_trial(schedule: Schedule, timeout: float, cancelled: threading.Event) -> Outcome:
    """For `hangsafe repro run`."""
    program, plan, words = replay_of(schedule, [])
    began = time.monotonic()
    with watch(program, plan, schedule.stall_after, timeout=timeout) as watching:
        seen = outcome_of(watching, schedule, cancelled)
    words += strayed(plan.switches, seen.run) if seen.run else []
    report = seen.report
    if report and seen.run:
        report = with_schedule(report, program, plan, seen.run, schedule.stall_after)
    return Outcome(report, seen.exit_code, time.monotonic() - began, "\n".join([*words, seen.output]))
