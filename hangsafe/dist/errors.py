"""The error of `hs.dist`, naming ranks in it, and getting it seen."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Sequence


class DistError(RuntimeError):
    """The ranks could not be joined, disagree about something, or lost their connection."""


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0-2, 5'."""
    ordered = sorted(set(ranks))
    spans = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        spans.append(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)))
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(spans)}"


def by_rank(values: Sequence[str]) -> str:
    """Each rank's value, with ranks that agree folded together: 'ranks 0-2: a; rank 3: b'."""
    agreeing: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        agreeing.setdefault(value, []).append(rank)
    return "; ".join(f"{name_ranks(ranks)}: {value}" for value, ranks in agreeing.items())


def flush_output() -> None:
    """Before an end that gives Python no chance to."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
