"""What a search came to, in words."""

from __future__ import annotations

import os
import shlex
import textwrap
from pathlib import Path

from hangsafe._diagnosis.report import Report
from hangsafe._diagnosis.text import brief, printable
from hangsafe._diagnosis.vocabulary import listed

from ..repro.results import counted
from ..respond.report_files import save
from .search import Failure, Result

_OUTSIDERS = {
    "children": "child processes",
    "peers": "the other ends of its sockets",
    "native-calls": "native calls that block",
    "native-threads": "threads of native libraries",
    "alarm": "an alarm signal",
}
_OUTPUT_LINES = 20


def publish(report: Report, report_dir: Path) -> str:
    """Saves the report, and gives its text."""
    try:
        path = save(report, report_dir)
    except OSError as error:
        return f"{brief(report)}\n  Cannot keep the report in {printable(report_dir)}: {error.strerror}"
    shortest = min(str(path), os.path.relpath(path), key=len)
    return f"{brief(report, shortest)}\n  Hang the same way again: hangsafe replay {printable(shlex.quote(shortest))}"


def failure_text(failure: Failure, again: str) -> str:
    how = "under the default schedule"
    if failure.seed is not None:
        how = f"with seed {failure.seed} (`{again.replace('{}', str(failure.seed), 1)}` runs that again)"
    output = "\n".join(map(printable, failure.output.splitlines()[-_OUTPUT_LINES:])) or "(it printed nothing)"
    heading = f"{counted(failure.runs, 'run')} {printable(failure.what)}, first {how}:"
    return f"{heading}\n{textwrap.indent(output, '  | ', lambda line: True)}"


def nothing_found(result: Result) -> list[str]:
    if not result.has_choices:
        return ["no hang found. The program starts no threads, so it has only one schedule."]
    lines = [f"no hang found in {counted(result.runs, 'schedule')} ({result.seconds:.1f} s). That proves nothing."]
    if not result.finished:
        lines.append("no run came to its end. Give it more --seconds, or a smaller piece of work.")
    outside = [words for name, words in _OUTSIDERS.items() if name in result.outsiders]
    lines.append(f"outside the scheduler's control: {listed([*outside, 'the order of events within a line'])}.")
    if result.unconfirmed:
        lines.append(f"{counted(result.unconfirmed, 'run')} seemed to hang, but did not when run again and watched.")
    if result.one_at_a_time_because:
        lines.append(f"runs went one at a time, because the program {result.one_at_a_time_because}. --jobs sets more.")
    return lines
