"""Whose code a file is, which decides whether its lines are points and whether it may be imported ahead."""

from __future__ import annotations

import os
import sys

HANGSAFE, STANDARD, LIBRARY, NEAR_LIBRARY, USER = range(5)  # As Owner in csrc/explore/points.h.

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# What runs differently under the agent must not count, or a schedule found without it would not replay with it.
_MACHINERY = tuple(f"{_PACKAGE}{name}{os.sep}" for name in ("_base", "_diagnosis", "_explore", "_record"))
_STANDARD = os.path.dirname(os.__file__) + os.sep


class Owners:
    def __init__(self, near_files: list[str]) -> None:
        self._near_files = set(near_files)
        # Such as the target of `pip install --target`.
        self._installed = (_PACKAGE, *(os.path.join(each, "") for each in sys.path if _holds_distributions(each)))

    def of(self, file: str) -> int:
        if file.startswith(_MACHINERY):
            return HANGSAFE
        if file.startswith("<"):  # Generated code, unless it is the program.
            return USER if file == "<string>" and sys.argv[:1] == ["-c"] else STANDARD
        if "-packages/" in file or file.startswith(self._installed):
            return NEAR_LIBRARY if file in self._near_files else LIBRARY
        return STANDARD if file.startswith(_STANDARD) else USER


def _holds_distributions(folder: str) -> bool:
    try:
        return "-packages" not in folder and any(name.endswith(".dist-info") for name in os.listdir(folder))
    except OSError:
        return False
