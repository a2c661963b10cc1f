"""uvloop: it sleeps in native code, so a span says which task its thread waits for."""

from __future__ import annotations

import asyncio
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from hangsafe._record.agent import parties, tasks
from hangsafe._record.agent.wrapping import around, guarded

if TYPE_CHECKING:
    from collections.abc import Callable


def install(module: Any) -> None:
    around(module.Loop, "run_until_complete", _run_until_complete)


def _run_until_complete(real: Callable[..., Any], loop: object, future: object) -> Any:
    is_task = isinstance(future, (asyncio.Task, CoroutineType))
    span = guarded(tasks.event_loop().run, loop, future) if is_task and parties.leads() else None
    try:
        return real(loop, future)
    finally:
        if span:
            span.end()
