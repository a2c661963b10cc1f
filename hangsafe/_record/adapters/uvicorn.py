"""uvicorn: a request is a piece of work until its response begins, and the server is otherwise idle."""

from __future__ import annotations

from typing import Any

from hangsafe._record.agent.spans import asgi_in_spans, serving, span_during
from hangsafe._record.agent.wrapping import around


def install_server(module: Any) -> None:
    span_during(module.Server, "main_loop", lambda _: serving())


def install_supervisors(module: Any) -> None:
    for supervisor in module.Multiprocess, module.BaseReload:
        span_during(supervisor, "run", lambda _: serving())


def install_config(module: Any) -> None:
    around(module.Config, "load", _load)


def _load(real: Any, config: Any) -> None:
    real(config)
    config.loaded_app = asgi_in_spans(config.loaded_app, _streams)


def _streams(send: Any) -> bool:
    """A body that is slow to come is a stream too."""
    return send.__self__.response_started or send.__self__.more_body
