"""uvicorn: a request is a piece of work until its response begins, and the server is otherwise idle."""

from __future__ import annotations

from typing import Any

from hangsafe._record.agent.spans import Span, request_name, serving, span_during


def install_server(module: Any) -> None:
    span_during(module.Server, "main_loop", lambda _: serving())


def install_supervisors(module: Any) -> None:
    for supervisor in module.Multiprocess, module.BaseReload:
        span_during(supervisor, "run", lambda _: serving())


def install_protocol(module: Any) -> None:
    span_during(module.RequestResponseCycle, "run_asgi", _request)


def _request(cycle: Any, _: object) -> Span:
    # A body that is slow to come is a stream too.
    return Span(
        request_name(cycle.scope["method"], cycle.scope["path"]),
        streams=lambda: cycle.response_started or cycle.more_body,
    )
