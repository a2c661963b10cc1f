"""What the runs of each script came to, as text."""

from __future__ import annotations

import os
import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hangsafe._diagnosis.text import brief, printable

from ..respond.report_files import save
from .catalog import Case
from .trial import Outcome


@dataclass
class Result:
    case: Case
    missing: list[str]  # if any, it was skipped
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def faults(self) -> list[str]:
        return [fault for outcome in self.outcomes if (fault := outcome.fault(self.case))]

    def row(self) -> list[str]:
        """For a case: its name, what it expects, the passes, the median seconds and the result."""
        case = self.case
        if self.missing:
            return [case.name, case.expected, "", "", f"skipped: needs {', '.join(self.missing)}"]
        faults = Counter(self.faults)
        passes = f"{len(self.outcomes) - faults.total()}/{len(self.outcomes)}"
        seconds = f"{statistics.median(outcome.seconds for outcome in self.outcomes):.1f}"
        verdict = "FAILED: " + "; ".join(fault for fault, _ in faults.most_common()) if faults else "ok"
        return [case.name, case.expected, passes, seconds, verdict]

    def tally(self) -> str:
        """For a user's script: how often it hung, by cause and line."""
        if self.missing:
            return f"{printable(self.case.name)} was skipped: it needs {', '.join(self.missing)}"
        hung = sum(outcome.report is not None for outcome in self.outcomes)
        counts = Counter((outcome.label, _lines(outcome)) for outcome in self.outcomes)
        rows = [[str(count), label, lines] for (label, lines), count in counts.most_common()]
        heading = f"{printable(self.case.name)} hung in {hung} of {counted(len(self.outcomes), 'run')}"
        return f"{heading}\n\n{table([['RUNS', 'OUTCOME', 'LINES'], *rows])}"

    def evidence(self, report_dir: Path) -> list[str]:
        """The first run of each kind that went wrong. Its report is kept in `report_dir`."""
        first: dict[tuple[str, str], Outcome] = {}
        for outcome in self.outcomes:
            if fault := outcome.fault(self.case):
                first.setdefault((fault, _lines(outcome)), outcome)
        return [
            f"{printable(self.case.name)}: {fault}\n{_indented(_evidence(outcome, report_dir))}"
            for (fault, _), outcome in first.items()
        ]


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _lines(outcome: Outcome) -> str:
    sites = outcome.report.cause.sites if outcome.report else []
    return ", ".join(map(str, sorted(sites, key=lambda site: (site.file, site.line))))


def _evidence(outcome: Outcome, report_dir: Path) -> str:
    if outcome.report is None:
        return "\n".join(map(printable, outcome.output.strip().splitlines())) or "(it printed nothing)"
    try:
        path = save(outcome.report, report_dir, os.geteuid())
    except OSError as error:
        return f"{brief(outcome.report, None)}\n\ncannot keep the report in {report_dir}: {error.strerror}"
    return brief(outcome.report, min(str(path), os.path.relpath(path), key=len))


def _indented(text: str) -> str:
    return textwrap.indent(text, "  | ", lambda line: True)
