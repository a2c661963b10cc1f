"""Show the hangsafe jobs on this host and what they wait for, live. It needs no daemon, and changes nothing."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time
import unicodedata
from collections import Counter
from typing import TYPE_CHECKING

from hangsafe._diagnosis.text import printable

from ..console import put
from ..respond.discovery import Discovery
from ..respond.watcher import JobStatus, Watcher
from ..serve.overview import Row, by_urgency, row_of
from .options import add_options, chosen, settings_from

if TYPE_CHECKING:
    import curses

_REDRAW_S = 1.0
_HEADINGS = ["PID", "USER", "JOB", "STATE", "PROCS", "STEPS", "STEPS/S", "OPS", "WAIT", ""]
_TO_THE_LEFT = {"USER", "JOB", "STATE", ""}
_WIDEST = {"USER": 10, "JOB": 24}


def configure(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "stall_after", "journal_dir")
    parser.add_argument("--once", action="store_true", help="print the table and exit, as it does into a pipe")


def main(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    view = _View(Discovery(settings, chosen(arguments, "stall_after"), passive=True), Watcher(settings, paced=True))
    with contextlib.closing(view.watcher):
        if not arguments.once and os.isatty(0) and os.isatty(1) and _live(view):
            return 0
        for _ in range(5):  # a deadlock's proof takes two looks, and a rate some time
            view.look()
            time.sleep(view.watcher.interval)
        put("\n".join(text for text, _ in view.lines(sys.maxsize)))
    return 0


class _View:
    def __init__(self, discovery: Discovery, watcher: Watcher) -> None:
        self.watcher = watcher
        self._discovery = discovery
        self._steps: dict[str, list[tuple[int, int]]] = {}  # recent (time in ns, count), by job

    def look(self) -> None:
        self.watcher.look(self._discovery.jobs())
        self._steps = {job.id: self._with_latest(job) for job in self.watcher.statuses if job.processes}

    def lines(self, most_rows: int, first: int = 0) -> list[tuple[str, str]]:
        """Each with the state that colours it."""
        jobs = by_urgency(self.watcher.statuses)
        counts = ", ".join(f"{count} {state}" for state, count in Counter(job.state for job in jobs).items())
        title = f"hangsafe on {os.uname().nodename}, {time.strftime('%H:%M:%S')}: {counts or 'no jobs'}"
        if unreadable := len(self._discovery.unreadable):
            title += f"; unreadable journals: {unreadable}"
        if not jobs:
            return [(title, ""), ("", ""), ("A job appears once it uses hangsafe, or runs under `hangsafe run`.", "")]
        rows = [row_of(job) for job in jobs[first : first + most_rows]]
        table = _aligned([_HEADINGS, *map(self._cells, rows)])
        return [(title, ""), ("", ""), *zip(table, ["heading", *(row.state for row in rows)], strict=True)]

    def _cells(self, row: Row) -> list[str]:
        (began, first), (ended, last) = (samples := self._steps.get(row.id, [(0, 0)]))[0], samples[-1]
        rate = f"{max(last - first, 0) / (ended - began) * 1e9:.1f}" if last and ended > began else ""
        site = row.incident and row.incident.site
        told = row.waits or ([row.incident.summary] if row.incident else [])
        what = ": ".join(filter(None, [f"{row.cause} at {site}" if site else row.cause, *told]))
        cells = [row.pid, row.user, row.name, row.state, row.processes, row.steps, rate, row.pending, row.oldest, what]
        return [printable(cell) for cell in cells]

    def _with_latest(self, job: JobStatus) -> list[tuple[int, int]]:
        status = max((process.status for process in job.processes), key=lambda status: status["steps"])
        return [*self._steps.get(job.id, [])[-20:], (status["now_ns"], status["steps"])]


def _live(view: _View) -> bool:
    """False if this Python or this terminal cannot."""
    try:
        import curses
    except ImportError:
        return False
    try:
        curses.setupterm()
    except curses.error:
        return False
    if not curses.tigetstr("cup"):
        return False
    curses.wrapper(_loop, view)
    return True


def _loop(screen: curses.window, view: _View) -> None:
    import curses

    styles = {"heading": curses.A_REVERSE}
    with contextlib.suppress(curses.error):
        curses.curs_set(0)
        curses.use_default_colors()
        curses.init_pair(1, curses.COLOR_RED, -1)
        curses.init_pair(2, curses.COLOR_YELLOW, -1)
        styles |= dict.fromkeys(["deadlock", "killed"], curses.color_pair(1) | curses.A_BOLD)
        styles |= dict.fromkeys(["stalled", "stopped"], curses.color_pair(2))
    screen.timeout(int(view.watcher.interval * 1000))
    first, key, drawn = 0, 0, 0.0
    while key not in (ord("q"), ord("Q")):
        view.look()
        height, width = screen.getmaxyx()
        room = max(height - 4, 1)
        move = {curses.KEY_DOWN: 1, curses.KEY_UP: -1, curses.KEY_NPAGE: room, curses.KEY_PPAGE: -room}.get(key, 0)
        first = max(min(first + move, len(view.watcher.statuses) - room), 0)
        if key != -1 or time.monotonic() - drawn >= _REDRAW_S:
            drawn = time.monotonic()
            screen.erase()
            lines = [*enumerate(view.lines(room, first))]
            lines.append((height - 1, ("q quits, arrows scroll. For a job's cause and stacks: hangsafe dump PID", "")))
            for number, (text, state) in lines:
                with contextlib.suppress(curses.error, UnicodeError):  # the last cell, or a tiny window
                    screen.addstr(number, 0, _fitted(text, width, left=True), styles.get(state, 0))
        key = screen.getch()
        if not sys.stdin.isatty():  # the terminal has hung up
            return


def _aligned(table: list[list[str]]) -> list[str]:
    columns = []
    for heading, *cells in zip(*table, strict=True):
        width = min(max(map(_width, [heading, *cells])), _WIDEST.get(heading, sys.maxsize))
        columns.append([_fitted(cell, width, heading in _TO_THE_LEFT) for cell in [heading, *cells]])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def _fitted(text: str, width: int, left: bool) -> str:
    if _width(text) > width:
        text = text[:width]
        while text and _width(text) >= width:
            text = text[:-1]
        text += "…"
    padding = " " * (width - _width(text))
    return text + padding if left else padding + text


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
