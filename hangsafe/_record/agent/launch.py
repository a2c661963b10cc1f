"""Puts the agent into other interpreters."""

from __future__ import annotations

import os

from hangsafe._base import settings
from hangsafe._record.agent.imports import when_imported
from hangsafe._record.agent.wrapping import around

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def job_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """`variables`, changed so that each Python started with them loads the agent, unless HANGSAFE_WATCH is off.

    The variable reaches a Python that has hangsafe installed, even if the job replaces PYTHONPATH. The path reaches
    the others.
    """
    if not settings.parse("watch", variables.get("HANGSAFE_WATCH", "").strip() or "1", "HANGSAFE_WATCH"):
        return dict(variables)
    path = variables.get("PYTHONPATH", "")
    if BOOT not in path.split(os.pathsep):
        path = f"{BOOT}{os.pathsep}{path}" if path else BOOT
    return {**variables, "HANGSAFE_WATCH": "1", "PYTHONPATH": path}


class _StartsAgent:
    def __reduce__(self) -> tuple[object, tuple[()]]:
        from hangsafe._record.agent import watch

        return watch, ()


def reach_spawned_children() -> None:
    """After `hs.watch()`, multiprocessing's new interpreters start the agent as they unpickle their instructions."""

    def prepare(real: Any, *args: Any, **kwargs: Any) -> dict[str, object]:
        return {**real(*args, **kwargs), "hangsafe": _StartsAgent()}

    when_imported("multiprocessing.spawn", lambda spawn: around(spawn, "get_preparation_data", prepare))
