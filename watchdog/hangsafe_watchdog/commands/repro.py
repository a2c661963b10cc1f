"""Replay known hangs and check their verdicts, or count how often a script of your own hangs."""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from hangsafe._diagnosis.text import brief

from ..console import UserError
from ..explore.findings import schedule_of
from ..explore.replaying import as_trial
from ..repro import catalog, needs, trial
from ..repro.catalog import Case
from ..repro.results import Result, counted, table
from .options import above_zero, settings_from
from .show import load

_RUN_USAGE = "hangsafe repro run NAME_OR_PATH... | --all [OPTIONS] [-- SCRIPT_ARGUMENTS...]"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"hangsafe repro list\n       {_RUN_USAGE}"
    parser.add_argument("action", choices=["list", "run"], help="show the cases, or run some")
    # Parsed in a second step, because a subparser would not say where `--` stood.
    parser.add_argument("words", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS).required = False
    parser.set_defaults(new_parser=type(parser))


def main(arguments: argparse.Namespace) -> int:
    parser = arguments.new_parser(prog=f"hangsafe repro {arguments.action}", description=__doc__, allow_abbrev=False)
    if arguments.action == "list":
        parser.parse_known(arguments.words)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
        _print(_listing(catalog.all_cases()))
        return 0

    _configure_run(parser)
    words = [*arguments.words, "--"]
    options = parser.parse_known(words[: words.index("--")])
    report_dir = Path(settings_from(options).report_dir)
    cases = _chosen(options, words[words.index("--") + 1 : -1])
    # Two runs of a user's script may share files or ports, which cases never do.
    jobs = options.jobs or (len(os.sched_getaffinity(0)) if all(case.verdict for case in cases) else 1)
    results = [Result(case, needs.missing(case)) for case in cases]
    interruption = _run_all(results, options.repeat, jobs)
    _print("\n\n".join(_paragraphs([each for each in results if each.outcomes or each.missing], report_dir)))
    if interruption:
        finished = sum(len(result.outcomes) for result in results)
        raise UserError(f"interrupted after {counted(finished, 'run')}", exit_code=128 + interruption)
    return 1 if any(result.faults for result in results) else 0


def _configure_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = _RUN_USAGE
    add = parser.add_argument
    add(
        "names", nargs="*", metavar="NAME_OR_PATH", help="a case, a family of cases, a script, or a report of `explore`"
    )
    add("--all", action="store_true", help="run every case")
    add("--repeat", type=above_zero(int), default=1, metavar="N", help="run each N times (default 1)")
    add("--jobs", type=above_zero(int), metavar="N", help="runs at once (default: one a core; 1 for your scripts)")
    add("--stall-after", metavar="SECONDS", help="as for `hangsafe run` (default 30; a case has its own)")
    add("--timeout", type=above_zero(float), metavar="SECONDS", help="end a run after this long (a case has its own)")
    add("--report-dir", metavar="DIR", help="where reports of unexpected hangs are kept (default ./hangsafe-reports)")


def _chosen(options: argparse.Namespace, script_arguments: list[str]) -> list[Case]:
    if options.all == bool(options.names):
        raise UserError("name the cases or scripts to run, or give --all, but not both. See `hangsafe repro list`")
    found = catalog.all_cases() if options.all else [case for word in options.names for case in _find(word)]
    if not found:
        raise UserError(f"this installation has no cases in {catalog.folder()}", exit_code=1)
    cases = list({case.path: case for case in found}.values())
    for case in cases:
        case.arguments = script_arguments
        case.timeout = options.timeout or case.timeout
        if options.stall_after:
            case.stall_after = settings_from(options).stall_after
    return cases


def _find(word: str) -> list[Case]:
    if not word.endswith(".json"):
        return catalog.find(word)
    path = Path(word).absolute()
    return [Case(path, schedule=schedule_of(load(path), path))]


def _run_all(results: list[Result], repeat: int, jobs: int) -> int:
    """Round by round, so that the runs of a heavy case are spread out. Returns the signal that cut it short, or 0."""
    cancelled = threading.Event()
    signals: list[int] = []

    def interrupt(number: int, frame: object = None) -> None:
        signals.append(number)
        if len(signals) == 1:  # a handler may run inside `set`, which is not reentrant
            cancelled.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    runs = [result for _ in range(repeat) for result in results if not result.missing]
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {pool.submit(_run_once, result.case, cancelled): result for result in runs}
        _progress(f"0 of {len(runs)} runs done")
        for done, future in enumerate(as_completed(futures), 1):
            if cancelled.is_set():
                break
            futures[future].outcomes.append(future.result())
            _progress(f"{done} of {len(runs)} runs done")
    finally:
        interrupt(0)
        pool.shutdown(cancel_futures=True)
        _progress("")
    return signals[0]


def _run_once(case: Case, cancelled: threading.Event) -> trial.Outcome:
    if case.schedule is None:
        return trial.run(case, cancelled)
    return as_trial(case.schedule, case.timeout or math.inf, cancelled)


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _paragraphs(results: list[Result], report_dir: Path) -> list[str]:
    paragraphs = [text for result in results for text in result.evidence(report_dir)]
    if len(results) == 1 and not paragraphs and results[0].outcomes and (report := results[0].outcomes[0].report):
        paragraphs.append(brief(report, None))
    paragraphs += [result.tally() for result in results if not result.case.verdict]
    if cases := [result for result in results if result.case.verdict]:
        paragraphs.append(table([["CASE", "EXPECTED", "PASSED", "SECONDS", "RESULT"], *map(Result.row, cases)]))
        failed, skipped = sum(bool(each.faults) for each in cases), sum(bool(each.missing) for each in cases)
        passed = len(cases) - failed - skipped
        paragraphs.append(f"{counted(len(cases), 'case')}: {passed} passed, {failed} failed, {skipped} skipped")
    return paragraphs


def _listing(cases: list[Case]) -> str:
    rows = [["FAMILY", "CASE", "EXPECTED", "NEEDS", "WHAT HAPPENS"]]
    for case in cases:
        origin = f" Modelled on {case.modelled_on}." if case.modelled_on else ""
        rows.append([case.family, case.name, case.expected, ",".join(needs.needs_of(case)), case.title + origin])
    return table(rows)


def _print(text: str) -> None:
    sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "replace"))
    sys.stdout.flush()
