"""The exception that a proven deadlock raises."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

# Loaded ahead, so that a DeadlockError waits for no import, which could itself block, or fail at exit.
from hangsafe import _diagnosis, _native
from hangsafe._diagnosis.text import brief

if TYPE_CHECKING:
    from hangsafe._native import Snapshot


class DeadlockError(RuntimeError):
    """This wait could never have ended. `report` is the incident's report, without stacks."""

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report if report is not None else _bare_report(message)


def _bare_report(summary: str) -> dict[str, Any]:
    return {
        "version": 1,
        "verdict": "deadlock",
        "summary": summary,
        "cause": {"kind": "unknown", "hint": "", "sites": []},
        "chain": [],
        "threads": [],
        "environment": {},
    }


def from_snapshot(frozen: Snapshot | None) -> DeadlockError:
    """The error for a wait that the watchdog failed. The native module calls this in the victim's thread."""
    plain = "this wait is part of a deadlock"
    if frozen is None or frozen["incident"] is None:
        return DeadlockError(plain)
    try:
        report = _diagnosis.deadlock_report(frozen)
        return DeadlockError(brief(report), report.to_json())
    except Exception as cause:  # The victim must get its DeadlockError whatever becomes of the explanation.
        error = DeadlockError(frozen["incident"]["message"] or plain)
        error.__cause__ = cause
        return error


_native.on_deadlock(from_snapshot)
