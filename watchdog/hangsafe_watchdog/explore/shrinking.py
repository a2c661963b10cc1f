"""Cuts a schedule down to the switches without which it does not hang, by delta debugging."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from hangsafe._diagnosis.schedule import Switch

from .runner import Stopped

_FEW = 12  # Among so few, every stretch is tried: a switch away and the one back can only go together.


def shrink(switches: list[Switch], attempt: Callable[[list[Switch]], list[Switch] | None]) -> list[Switch]:
    """`attempt` gives the switches that a run made, if it hung. When it raises Stopped, the best so far will do."""

    def improves(fewer: list[Switch]) -> bool:
        nonlocal switches
        made = attempt(fewer)
        if made is None or _size(made) >= _size(switches):
            return False
        switches = made
        return True

    with contextlib.suppress(Stopped):
        length = len(switches)
        while length and switches:
            before = _size(switches)
            # From the end, since a late switch is not needed for the earlier ones to be reached.
            for stop in range(len(switches), 0, -1 if len(switches) <= _FEW else -length):
                if stop <= len(switches):
                    improves(switches[: max(stop - length, 0)] + switches[stop:])
            if length > 2 or _size(switches) == before:
                length = min((length + 1) // 2 if length > 2 else length - 1, len(switches))
        for index in range(len(switches)):
            if index < len(switches) and switches[index].expired:
                improves([*switches[:index], replace(switches[index], expired=""), *switches[index + 1 :]])
    return switches


def _size(switches: list[Switch]) -> tuple[int, int]:
    return len(switches), sum(bool(each.expired) for each in switches)
