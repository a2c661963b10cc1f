"""Watch every hangsafe job on this host, report its hangs, and serve metrics and pages. Needs no configuration."""

from __future__ import annotations

import argparse
import contextlib
import re
import resource
import signal
import time
from pathlib import Path

from hangsafe._base.settings import Settings

from ..console import say
from ..doctor.host import why_unwritable
from ..evidence.jobs import Job
from ..evidence.trees import OWN_SETTINGS, NamedJobs
from ..respond.discovery import Discovery
from ..respond.watcher import Watcher
from ..serve.server import serve
from . import peers
from .options import add_options, add_server_options, chosen, process_from, settings_from, token_from

DEFAULT_ADDRESS = "127.0.0.1:9787"


def configure(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "listen", "stall_after", "report_dir", "on_hang", "kill_after", "on_report", "journal_dir")
    add_server_options(parser)
    peers.configure(parser)
    parser.add_argument(
        "--pid", type=int, action="append", default=[], help="also watch this process tree, which needs no journal"
    )
    parser.add_argument(
        "--match",
        metavar="PATTERN",
        type=_pattern,
        action="append",
        default=[],
        help="the same for each process, now or later, whose command line has this regular expression",
    )


def main(arguments: argparse.Namespace) -> int:
    settings, overruled = settings_from(arguments), chosen(arguments, *OWN_SETTINGS)
    token = token_from(arguments, settings)
    named = NamedJobs([process_from(pid) for pid in arguments.pid], arguments.match, settings, overruled)
    peers.start(arguments, token)
    _prepare(settings)

    stop: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: stop.append(number))
    discovery = Discovery(settings, overruled)
    with contextlib.closing(Watcher(settings, paced=True, archive=Path(settings.report_dir))) as watcher:
        _round(discovery, named, watcher)  # so that the first scrape is already right
        url = serve(settings.listen or DEFAULT_ADDRESS, watcher, token)
        say(f"watching the jobs in {settings.journal_dir}; reports go to {settings.report_dir}")
        say(f"pages at {url}/ and metrics at {url}/metrics")
        while not stop:
            time.sleep(watcher.interval)
            _round(discovery, named, watcher)
    return 0


def _round(discovery: Discovery, named: NamedJobs, watcher: Watcher) -> None:
    try:
        jobs: list[Job] = named.beside(discovery.jobs())
    except OSError as error:  # out of descriptors or memory, which may pass
        if not watcher.errors:
            say(f"cannot look for jobs: {error}")
        watcher.errors += 1
        return
    while discovery.notices:
        watcher.incidents.add(*discovery.notices.pop(0))
    watcher.look(jobs)
    watcher.unreadable_journals = len(discovery.unreadable)


def _prepare(settings: Settings) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # two for each process
    try:
        Path(settings.journal_dir).mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        say(f"cannot make the journal directory {settings.journal_dir}: {error.strerror}")
    # The report directory is made at the first report, but now is when someone is there to read of trouble.
    if problem := why_unwritable(Path(settings.report_dir)):
        say(f"cannot write into {settings.report_dir}: {problem}. Reports will only be printed. Set --report-dir.")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None
