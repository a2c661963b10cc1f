"""APScheduler: a run of a job is a piece of work, and a process with a scheduler may be waiting for the next."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hangsafe._base import marks
from hangsafe._native import agent as native
from hangsafe._record.agent.spans import Span, serving, span_during, takes_work
from hangsafe._record.agent.wrapping import around

if TYPE_CHECKING:
    from collections.abc import Callable


def install_base(module: Any) -> None:
    around(module.BaseScheduler, "start", _start)


def install_blocking(module: Any) -> None:
    """On any other thread it is a timer like any other, whose next job may end a wait."""
    span_during(module.BlockingScheduler, "_main_loop", lambda _: serving() if native.is_main_thread() else None)


def install_jobs(module: Any) -> None:
    for name in "run_job", "run_coroutine_job":
        span_during(module, name, lambda job, *_: Span(f'job "{job.name[-40:]}"', marks.REQUEST))


def _start(real: Callable[..., None], scheduler: object, *args: Any, **kwargs: Any) -> None:
    takes_work(scheduler)
    real(scheduler, *args, **kwargs)
