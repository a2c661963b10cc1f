"""A parameter group: its options are checked as they are set."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from hangsafe._base import capturing

Check = tuple[Callable[[Any], bool], str]  # whether a value is valid, and what is expected


def _is_size(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _are_betas(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2 and all(_is_size(beta) and beta < 1 for beta in value)


def _is_flag(value: Any) -> bool:
    return value in (True, False)


SIZE: Check = (_is_size, "a finite number that is 0 or more")
FLAG: Check = (_is_flag, "True or False")
BETAS: Check = (_are_betas, "two numbers that are 0 or more and under 1")


class ParamGroup(dict[str, Any]):
    """A dict of "params" and their options. Keys of the user's own, such as "initial_lr" or "name", are kept."""

    def __init__(self, owner: str, checks: Mapping[str, Check], values: Mapping[str, Any]) -> None:
        # Version 0.1 pickled a check that refused amsgrad.
        self._owner, self._checks = owner, {**checks, "amsgrad": FLAG} if "amsgrad" in checks else checks
        for key, value in values.items():
            self._check(key, value)
        super().__init__(values)

    def __setitem__(self, key: str, value: Any) -> None:
        capturing.refuse(
            f"Setting the optimizer's {key!r}", "set it between calls of the step, and each replay will use it"
        )
        self._check(key, value)
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def __ior__(self, values: Any) -> ParamGroup:  # type: ignore[override, misc]
        self.update(values)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ParamGroup, (self._owner, self._checks, dict(self))

    def _check(self, key: str, value: Any) -> None:
        if key in self._checks:
            is_valid, expected = self._checks[key]
            if not is_valid(value):
                raise ValueError(f"{self._owner}: got {key}={value!r}, expected {expected}")
        elif key not in self and (meant := _misspelt(key, self._checks)):
            raise ValueError(f"{self._owner}: unknown option {key!r}; did you mean {meant!r}?")


def _misspelt(key: str, options: Iterable[str]) -> str | None:
    """The option that `key` is a slip for. One that only adds words, such as "max_momentum", is the user's own."""
    spelling = str(key).lower()
    if spelling == "learning_rate" and "lr" in options:
        return "lr"
    for option in difflib.get_close_matches(spelling, list(options), n=1, cutoff=0.8):
        if not spelling.startswith(f"{option}_") and not spelling.endswith(f"_{option}"):
            return option
    return None
