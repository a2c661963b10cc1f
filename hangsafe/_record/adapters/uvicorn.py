"""uvicorn: a request is a piece of work until its response begins, and the server is otherwise idle."""

from __future__ import annotations

from typing import Any

from hangsafe._record.agent.spans import asgi_in_spans, serving, span_during
from hangsafe._record.agent.wrapping import around, guarded


def install_server(module: Any) -> None:
    span_during(module.Server, "main_loop", lambda _: serving())


def install_supervisors(module: Any) -> None:
    for supervisor in module.Multiprocess, module.BaseReload:
        span_during(supervisor, "run", lambda _: serving())


def install_protocol(module: Any) -> None:
    own = (each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__)
    for protocol in (each for each in own if hasattr(each, "data_received")):
        around(protocol, "__init__", _connect)


def _connect(real: Any, protocol: Any, *args: Any, **kwargs: Any) -> None:
    real(protocol, *args, **kwargs)
    guarded(lambda: setattr(protocol, "app", asgi_in_spans(protocol.app, _streams)))


def _streams(send: Any) -> bool:
    """A body that is slow to come is a stream too."""
    return send.__self__.response_started or send.__self__.more_body
