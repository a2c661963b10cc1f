"""Reads the loop that a thread is in from its source. From outside, a poll and a paced loop both only sleep."""

from __future__ import annotations

import ast
import functools
import os
import re
import stat
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from hangsafe._diagnosis.sites import Site

from . import loop_shapes

_MAX_SOURCE_BYTES = 1 << 20
_PAUSES = re.compile(r"sleep|wait|select|poll|delayfunc")


@dataclass(frozen=True)
class Loop:
    site: Site
    code: str
    bounded: bool  # it ends by a count or by the clock, or yields on each turn, whatever anyone else does
    endless: bool  # nothing ends it
    empty: bool  # it does nothing but test its condition
    limited: bool  # it may end sooner, but gives up by a count or by the clock
    periodic: bool  # it is endless, and calls something on each turn, as a service does
    heartbeat: bool  # it only pauses and logs, and its thread or task does nothing after it
    repeats_itself: bool  # a poll whose reads and log lines bring no news


@dataclass(frozen=True, eq=False)
class Source:
    lines: list[str]
    loops: list[ast.For | ast.While]
    functions: list[ast.FunctionDef | ast.AsyncFunctionDef]


def loop_around(pid: int, frames: Sequence[Site]) -> Loop | None:
    """The nearest loop. One in a library that called the user's code, such as a pool's, does not count."""
    last_users = max((depth for depth, frame in enumerate(frames) if frame.is_users), default=len(frames))
    for depth, frame in enumerate(frames[: last_users + 1]):
        source = _source(pid, frame.file)
        if source is None:
            continue
        start = max((each.lineno for each in source.functions if _is_inside(frame.line, each)), default=0)
        around = [each for each in source.loops if _is_inside(frame.line, each, after=start)]
        loops = [_describe(source, each, frame.file, frame.function, depth == last_users) for each in around]
        if loops:
            return max(loops, key=lambda loop: (not loop.bounded, loop.site.line))
    return None


def pauses_on_purpose(pid: int, frame: Site) -> bool:
    """Whether the line itself asks for a pause. If not, native code is retrying, as SQLite does for a lock."""
    return _PAUSES.search(_code_at(pid, frame)) is not None


def sets_a_time(pid: int, frame: Site) -> bool:
    """Whether the line itself pauses or gives a timeout."""
    return pauses_on_purpose(pid, frame) or "timeout" in _code_at(pid, frame)


def has_function_at(pid: int, file: str, line: int, function: str) -> bool:
    """A lambda or a comprehension has no name to check."""
    source, name = _source(pid, file), function.split(".")[-1]
    if source is None or name.startswith("<"):
        return source is not None and line <= len(source.lines)
    return any(each.name == name and _is_inside(line, each) for each in source.functions)


def _code_at(pid: int, frame: Site) -> str:
    source = _source(pid, frame.file)
    return "".join(source.lines[frame.line - 1 : frame.line]) if source else ""


def _is_inside(line: int, block: ast.stmt, after: int = 0) -> bool:
    return after < block.lineno <= line <= (block.end_lineno or 0)


@functools.lru_cache(maxsize=256)
def _describe(source: Source, loop: ast.For | ast.While, file: str, function: str, is_outermost: bool) -> Loop:
    ways = loop_shapes.ways_out(loop)
    # The standard library's scheduler works through a queue of timers.
    is_scheduler = (os.path.basename(file), function.split(".")[-1]) == ("sched.py", "run")
    is_last = is_outermost and any(each.body[-1] is loop for each in source.functions)
    return Loop(
        Site(file, loop.lineno, function),
        ast.unparse(loop),
        bounded=(bool(ways) and all(ways)) or is_scheduler,
        endless=not ways,
        empty=isinstance(loop, ast.While) and all(isinstance(each, ast.Pass | ast.Continue) for each in loop.body),
        limited=any(ways) or loop_shapes.calls_what_advances(loop, source.functions),
        periodic=not ways and loop_shapes.does_work(loop),
        heartbeat=is_last and not any(ways) and loop_shapes.only_reports(loop),
        repeats_itself=bool(ways) and not any(ways) and loop_shapes.only_asks_again(loop),
    )


def _source(pid: int, file: str) -> Source | None:
    path = f"/proc/{pid}/root{file}" if file.startswith("/") else f"/proc/{pid}/cwd/{file}"
    try:
        status, user = os.stat(path), os.stat(f"/proc/{pid}").st_uid
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode) or not 0 < status.st_size <= _MAX_SOURCE_BYTES:
        return None
    if user not in (0, os.geteuid()):
        return None  # a stack can name any file, and a root watcher must not read that for another user
    return _parse(path, status.st_mtime_ns)


@functools.lru_cache(maxsize=16)
def _parse(path: str, modified: int) -> Source | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            data = file.read(_MAX_SOURCE_BYTES) or b""
            nodes = list(ast.walk(ast.parse(data)))
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return Source(
        [line.decode(errors="replace") for line in data.splitlines()],
        [node for node in nodes if isinstance(node, ast.For | ast.While)],
        [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)],
    )
