"""Puts the agent into multiprocessing's new interpreters."""

from __future__ import annotations

from hangsafe._record.agent.imports import when_imported
from hangsafe._record.agent.wrapping import around
from hangsafe._record.runtime import MULTIPROCESSING

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _StartsAgent:
    def __reduce__(self) -> tuple[object, tuple[()]]:
        from hangsafe._record.agent import watch

        return watch, ()


def reach_spawned_children() -> None:
    """After `hs.watch()`, multiprocessing's new interpreters start the agent as they unpickle their instructions."""

    def prepare(real: Any, *args: Any, **kwargs: Any) -> dict[str, object]:
        return {**real(*args, **kwargs), "hangsafe": _StartsAgent()}

    for package in MULTIPROCESSING:
        when_imported(f"{package}.spawn", lambda spawn: around(spawn, "get_preparation_data", prepare))
