"""What a hang means, and how to say it. Loads neither NumPy nor CuPy.

Data flows one way. Sources give `facts`, from which a watcher's policy draws a `graph.Graph`. Its verdict on that is a
`hang.Hang`, `describe` makes that a `report.Report`, and `text` renders it.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from .describe import describe, job_name, timestamp
from .hang import frozen_hangs
from .masking import masked_report
from .report import Cause, Job, Report
from .sites import Site

if TYPE_CHECKING:
    from hangsafe._native import Snapshot


def deadlock_report(snapshot: Snapshot) -> Report:
    """What a DeadlockError carries, from this process's frozen snapshot."""
    return masked_report(_unmasked_report(snapshot), os.environ)


def _unmasked_report(snapshot: Snapshot) -> Report:
    job = Job(job_name(sys.orig_argv), snapshot["pid"])
    incident = snapshot["incident"]
    message = incident["message"] if incident else ""
    if not message and (hangs := frozen_hangs(snapshot)):
        return describe(hangs[0], job)
    # The proof took other processes' journals, so all that this one knows is what the watcher told it.
    victim = incident["victim"] if incident else None
    # A rank is told through a listener that has idled since it joined, so its own waits give the line and the time.
    real = [wait for node in snapshot["nodes"] if (wait := node["wait"]) and not node.get("idle")]
    waits = [wait for wait in real if wait["serial"] == victim]
    waits = waits or [wait for wait in real if wait["kind"] in ("collective", "stream")]
    sites = [Site(*wait["site"]).quoted() for wait in waits if wait["site"]]
    cause = Cause("cross-process", "read the watcher's report, which has the other processes' part.", sites)
    summary = message or "A watcher proved that this wait can never end."
    seconds = round((snapshot["now_ns"] - waits[0]["since_ns"]) / 1e9, 3) if waits else 0.0
    return Report("deadlock", summary, cause, timestamp(), seconds, job)
