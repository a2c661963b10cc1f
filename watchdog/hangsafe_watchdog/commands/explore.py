"""Run a Python program under many thread schedules. Exits with 124 at the first hang, and with 0 if there is none."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import signal
import sys
import time
from pathlib import Path

from ..console import UserError, say, show
from ..explore.plans import Program
from ..explore.search import Result, Search
from ..explore.summary import failure_text, nothing_found, publish
from ..repro.results import counted
from .options import above_zero, settings_from

HANG_EXIT_CODE = 124
_DEFAULT_SECONDS = 60
_LOG_EVERY_S = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hangsafe explore [OPTIONS] -- COMMAND..."
    add = parser.add_argument
    add("--seconds", type=above_zero(float), metavar="S", help="search this long (default 60, unless --runs is given)")
    add("--runs", type=above_zero(int), metavar="N", help="try at most N schedules, besides the default one")
    add("--seed", type=int, default=1, metavar="N", help="of the first schedule; the next has N + 1 (default 1)")
    add("--jobs", type=above_zero(int), metavar="N", help="runs at once (default: one a core, if they share nothing)")
    add("--report-dir", metavar="DIR", help="where the report goes (default ./hangsafe-reports)")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(arguments: argparse.Namespace) -> int:
    report_dir = Path(settings_from(arguments).report_dir)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise UserError("no command to explore; try `hangsafe explore -- python script.py`")
    seconds = arguments.seconds or (math.inf if arguments.runs else _DEFAULT_SECONDS)
    say("the program will run many times, and its side effects (files, requests) will happen each time")
    interrupt_on_signals()

    progress = _Progress()
    search = Search(Program(command, os.getcwd()), seconds, arguments.runs, arguments.seed, arguments.jobs, progress)
    interrupted = True
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(progress):
        search.run()
        interrupted = False
    result = search.result
    for failure in result.failures.values():
        show(f"hangsafe: {failure_text(failure, '--seed {} --runs 1')}")
    if result.report:
        say(f"found a hang in {counted(result.runs, 'schedule')} ({result.seconds:.1f} s)")
        show(publish(result.report, report_dir))
        return HANG_EXIT_CODE
    if result.failures and not result.has_choices:
        raise UserError("the program failed before it started a thread, so there was nothing to explore")
    for line in nothing_found(result):
        say(line)
    return 130 if interrupted else 0


def interrupt_on_signals() -> None:
    """So that the program, which is in a session of its own, is ended too."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


class _Progress:
    """One line that is rewritten on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._logged_at = time.monotonic()

    def __call__(self, result: Result, doing: str) -> None:
        text = f"{counted(result.runs, 'schedule')} in {result.seconds:.0f} s, {result.jobs} at a time"
        text += f"; {doing}" if doing else ""
        if self._on_terminal:
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
        elif time.monotonic() > self._logged_at + _LOG_EVERY_S:
            self._logged_at = time.monotonic()
            say(text)

    def close(self) -> None:
        if self._on_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
