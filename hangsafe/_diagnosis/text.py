"""A report as text for a terminal."""

from __future__ import annotations

import shlex
import textwrap

from .chain import shortened
from .ranks.telling import ranks_text
from .report import Frame, Link, Report, Stack
from .vocabulary import duration, listed

WIDTH = 120
SCREEN_LINKS = 12
STORY_STEPS = 12
MAX_INDENT = 8
MAX_TEXT_COLUMN = 76
MIN_CODE_COLUMN = 12
GOOD_CODE_COLUMN = 24

_TIMING = {
    "deadlock": "proven after {}",
    "stalled": "no progress for {}",
    "slow": "waiting for {}",
    "killed": "after waiting {}",
    "running": "watched for {}",
}


def printable(text: object) -> str:
    """Names come from the job, so an escape sequence or a line break in one must not reach the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def brief(report: Report, path: str | None = None) -> str:
    """The cause, in no more than a screen."""
    lines = _diagnosis(report, shortened(report.chain, SCREEN_LINKS))
    if path:
        lines.append(f"  Stacks and environment: hangsafe show {printable(shlex.quote(path))}")
    return "\n".join(lines)


def full(report: Report) -> str:
    lines = _diagnosis(report, report.chain)
    if report.cause.sites:
        lines += ["", f"Cause: {printable(report.cause.kind)}"]
    for site in report.cause.sites:
        lines.append(printable(f"  {site.file}:{site.line} in {site.function}   {site.code}".rstrip()))
    if report.threads:
        lines += ["", "Stacks, innermost call first"]
    for stack in report.threads:
        lines += _stack(stack)
    if report.environment:
        lines += ["", printable(f"Environment at {report.time}" if report.time else "Environment")]
    for name, value in report.environment.items():
        lines += _setting(name, value)
    return "\n".join(lines)


def _diagnosis(report: Report, chain: list[Link]) -> list[str]:
    timing = _TIMING.get(report.verdict, "after {}").format(duration(report.seconds))
    job = report.job
    pids = f"pid {job.main_pid}, held up in pid {job.pid}" if job.main_pid else f"pid {job.pid}"
    where = f" in {job.name} ({pids}), {timing}" if job.pid else ""
    lines = [printable(f"hangsafe: {report.verdict.upper()}{where}"), "", *_paragraph(report.summary), ""]
    if chain:
        lines += [*_chain(chain), ""]
    if report.schedule:
        lines += [*_story(report.schedule.story), ""]
    if report.cause.hint:
        lines += _paragraph(f"Try: {report.cause.hint}")
    for note in report.notes:
        lines += _paragraph(f"Note: {note}")
    return lines


def _story(steps: list[str]) -> list[str]:
    if not steps:
        return ["  It hangs when each thread simply runs until it has to wait."]
    lines = [line for number, step in enumerate(steps[:STORY_STEPS], 1) for line in _paragraph(f"{number}. {step}")]
    return ["  It hangs when:", *lines, *([f"  … {len(steps) - STORY_STEPS} more"] if steps[STORY_STEPS:] else [])]


def _paragraph(text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent="  ",
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _chain(links: list[Link]) -> list[str]:
    texts = [
        branch + (f"… {link.omitted} more" if link.omitted else printable(link.text))
        for link, branch in zip(links, _branches(links), strict=True)
    ]
    places = [printable(link.site or "") for link in links]
    text_width = max((len(text) for text in texts if len(text) <= MAX_TEXT_COLUMN), default=0)
    place_width = max(map(len, places))
    lines = []
    for link, text, place in zip(links, texts, places, strict=True):
        line = f"  {text:{text_width}}   {place:{place_width}}   "
        code = printable(link.site.code if link.site else "")
        room = WIDTH - len(line)
        if link.at_fault and code and room < min(len(code), GOOD_CODE_COLUMN):
            # This is the line to read, so it gets a row of its own.
            lines += [line.rstrip(), f"  {'':{text_width}}   {_cut(code, WIDTH - text_width - 5)}"]
        else:
            lines.append((line + _cut(code, room) if room >= MIN_CODE_COLUMN else line).rstrip())
    return lines


def _branches(links: list[Link]) -> list[str]:
    """What to draw before each line of the tree."""
    # Indent by rank rather than by depth, which jumps where lines were left out.
    ranks = {depth: min(rank, MAX_INDENT) for rank, depth in enumerate(sorted({link.depth for link in links}))}
    branches = []
    going_on: set[int] = set()  # The ranks at which a later line hangs from the same parent.
    for link in reversed(links):
        rank = ranks[link.depth]
        trunk = "".join("│  " if level in going_on else "   " for level in range(1, rank))
        branches.append(trunk + ("├─ " if rank in going_on and rank < MAX_INDENT else "└─ ") if rank else "")
        going_on = {level for level in going_on if level < rank} | {rank}
    return branches[::-1]


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 1] + "…"


def ranks_of(stack: Stack) -> str:
    """Such as "rank 3 on node-2", or nothing if its threads belong to no rank."""
    ranks, hosts = {each.rank for each in stack.threads if each.rank is not None}, {each.host for each in stack.threads}
    return ranks_text(ranks) + (f" on {hosts.pop()}" if len(hosts) == 1 and "" not in hosts else "") if ranks else ""


def _stack(stack: Stack) -> list[str]:
    names = [
        f"{thread.name} (pid {thread.pid}, tid {thread.tid}{', holds the GIL' * thread.holds_gil})"
        for thread in stack.threads
    ]
    count = f"{len(names)} threads: " if len(names) > 1 else ""
    heading = ": ".join(filter(None, [ranks_of(stack), f"{count}{listed(names)}"]))
    return ["", printable(f"  {heading}"), *(printable(f"    {_frame(frame)}") for frame in stack.frames)]


def _frame(frame: Frame) -> str:
    if frame.native:
        return f"  {_cut(frame.function, MAX_TEXT_COLUMN)} [{frame.file.rpartition('/')[2]}]"
    return f"{frame.function} ({frame.file}:{frame.line})"


def _setting(name: str, value: object) -> list[str]:
    if isinstance(value, dict):
        return [printable(f"  {name}:"), *(printable(f"    {key}={item}") for key, item in value.items())]
    if isinstance(value, list):
        value = shlex.join(map(str, value))
    return [printable(f"  {name}: {value}")]
