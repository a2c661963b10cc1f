"""Reads the loop that a thread is in from its source. From outside, a poll and a paced loop both only sleep."""

from __future__ import annotations

import ast
import functools
import os
import re
import stat
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from hangsafe.diagnosis.sites import Site

_MAX_SOURCE_BYTES = 1 << 20
_ENDLESS = re.compile(r"\b(count|cycle|repeat|iter)\(")
_CLOCK = re.compile(r"\b(time|monotonic|perf_counter|now|utcnow)(_ns)?\(")
_PAUSES = re.compile(r"sleep|wait|select|poll")


@dataclass(frozen=True)
class Loop:
    site: Site
    code: str
    bounded: bool  # it ends by a count or by the clock, whatever anyone else does
    endless: bool  # nothing ends it
    empty: bool  # it does nothing but test its condition


@dataclass(frozen=True)
class Source:
    lines: list[str]
    loops: list[ast.For | ast.While]
    functions: list[ast.FunctionDef | ast.AsyncFunctionDef]


def loop_around(pid: int, frames: Sequence[Site]) -> Loop | None:
    """The nearest loop. One in a library that called the user's code, such as a pool's, does not count."""
    last_users = max((depth for depth, frame in enumerate(frames) if frame.is_users), default=len(frames))
    for frame in frames[: last_users + 1]:
        source = _source(pid, frame.file)
        if source is None:
            continue
        start = max((each.lineno for each in source.functions if _is_inside(frame.line, each)), default=0)
        loops = [_describe(each, frame) for each in source.loops if _is_inside(frame.line, each, after=start)]
        if loops:
            return max(loops, key=lambda loop: (not loop.bounded, loop.site.line))
    return None


def pauses_on_purpose(pid: int, frame: Site) -> bool:
    """Whether the line itself asks for a pause. If not, native code is retrying, as SQLite does for a lock."""
    source = _source(pid, frame.file)
    return bool(source and _PAUSES.search("".join(source.lines[frame.line - 1 : frame.line])))


def _is_inside(line: int, block: ast.stmt, after: int = 0) -> bool:
    return after < block.lineno <= line <= (block.end_lineno or 0)


def _describe(loop: ast.For | ast.While, frame: Site) -> Loop:
    exits = [_counts(condition, loop) for condition in _exit_conditions(loop.body, None)]
    if isinstance(loop, ast.For):
        exits += [] if _ENDLESS.search(ast.unparse(loop.iter)) else [True]
    elif not isinstance(loop.test, ast.Constant):
        exits.append(_counts(loop.test, loop))
    empty = isinstance(loop, ast.While) and all(isinstance(each, ast.Pass | ast.Continue) for each in loop.body)
    site = Site(frame.file, loop.lineno, frame.function)
    return Loop(site, ast.unparse(loop), bounded=bool(exits) and all(exits), endless=not exits, empty=empty)


def _exit_conditions(nodes: Iterable[ast.AST], condition: ast.expr | None) -> Iterator[ast.expr | None]:
    """For each statement that leaves the loop, the test of the nearest `if` around it."""
    for node in nodes:
        if isinstance(node, ast.Break | ast.Return | ast.Raise):
            yield condition
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            yield from _exit_conditions(
                ast.iter_child_nodes(node), node.test if isinstance(node, ast.If) else condition
            )


def _counts(test: ast.expr | None, loop: ast.For | ast.While) -> bool:
    """Whether the condition is only about the clock, or about something that every turn steps or shortens."""
    if test is None or isinstance(test, ast.BoolOp):
        return False
    condition = ast.unparse(test)
    if _CLOCK.search(condition) or f"{condition}.pop" in ast.unparse(loop):
        return True
    stepped: list[ast.expr] = [each.target for each in loop.body if isinstance(each, ast.AugAssign)]
    stepped += [loop.target] if isinstance(loop, ast.For) else []
    # A call may ask the world, as `exists(name % attempt)` does.
    asks = any(isinstance(each, ast.Call) and ast.unparse(each.func) != "len" for each in ast.walk(test))
    return not asks and any(re.search(rf"\b{re.escape(ast.unparse(name))}\b", condition) for name in stepped)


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
