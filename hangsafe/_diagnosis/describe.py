"""From a verdict to its report."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence

from .causes import explain, rule_for
from .chain import chain_for
from .hang import Hang
from .ranks.story import ranks_at_fault
from .report import Job, Report
from .vocabulary import label

_PYTHON = re.compile(r"python[\d.]*t?")


def describe(hang: Hang, job: Job) -> Report:
    """Everything that the graph alone can say. A watcher adds stacks and the environment."""
    summary, cause = explain(hang)
    cause.ranks = sorted({member.rank for member in ranks_at_fault(hang)})
    chain = (rule_for(hang).chain or chain_for)(hang)
    seconds = round(hang.seconds, 3)
    # Nothing is known to wait for these, but a stuck kernel may be why a thread is not woken.
    aside = [each for each in hang.standing_streams if each not in hang.reached and hang.verdict == "stalled"]
    notes = [*hang.graph.notes, *(f"{label(each)} {each.facts['doing']}." for each in aside[:2])]
    return Report(hang.verdict, summary, cause, timestamp(), seconds, job, chain, notes=notes)


def timestamp() -> str:
    # Not datetime: in Python 3.13.0 its astimezone crashes while the interpreter shuts down.
    now = time.localtime()
    offset = time.strftime("%z", now)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', now)}{offset[:3]}:{offset[3:5]}"


def job_name(command: Sequence[str]) -> str:
    """What a person would call the command: its script, else its module, else its program."""
    program = os.path.basename(command[0]) if command else "unknown"
    for word, following in zip(command, [*command[1:], ""], strict=False):
        if word == "-c":
            break  # what follows is code, which may hold anything
        if word.endswith(".py") and not word.startswith("-"):
            return os.path.basename(word)
        if word == "-m" and _PYTHON.fullmatch(program):
            program = following
    return program
