"""Stacks that a job's own watchdog thread took. They need neither ptrace nor the GIL, and have no native frames."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .report import Frame, Stack, Thread

if TYPE_CHECKING:
    from hangsafe._native import StackData


def stacks_from(pid: int, taken: Iterable[StackData] | None) -> list[Stack]:
    """One for each thread, from `Reader.stacks` or a frozen snapshot."""
    return [
        Stack(
            [Thread(pid, each["tid"], each["name"] or f"thread {each['tid']}", each["holds_gil"])],
            [Frame(function, file, line) for file, line, function in each["frames"]],
        )
        for each in taken or []
    ]
