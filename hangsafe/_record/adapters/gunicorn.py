"""gunicorn: a request is a piece of work, and the master and its workers are otherwise idle."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hangsafe._base.marks import REQUEST
from hangsafe._record.agent.spans import Span, current, request_name, serving, span_during, stream
from hangsafe._record.agent.task_edges import variables_of
from hangsafe._record.agent.wrapping import around

if TYPE_CHECKING:
    from collections.abc import Callable


def install_master(module: Any) -> None:
    span_during(module.Arbiter, "run", lambda _: serving())


def install_workers(module: Any) -> None:
    """Any class of worker has loaded the application by the time that it runs."""

    def init_process(real: Callable[..., None], worker: Any) -> None:
        span_during(worker, "run", serving)
        real(worker)

    around(module.Worker, "init_process", init_process)


def install_sync(module: Any) -> None:
    span_during(module.SyncWorker, "handle_request", lambda _, __, request, client, *___: _request(request, client))


def install_threads(module: Any) -> None:
    span_during(module.ThreadWorker, "handle_request", lambda _, request, link: _request(request, link.sock))


def install_responses(module: Any) -> None:
    def send_headers(real: Callable[..., None], response: Any) -> None:
        real(response)
        if response.chunked and (span := current.get()):
            stream(span)

    around(module.Response, "send_headers", send_headers)


def install_asgi(module: Any) -> None:
    def describe(_: object, request: Any, *__: object) -> Span:
        span = Span(request_name(request.method, request.path), REQUEST)
        span.streams = lambda: variables_of(span.task, "_handle_http_request")["response_started"]
        return span

    span_during(module.ASGIProtocol, "_handle_http_request", describe)


def _request(request: Any, client: Any) -> Span:
    return Span(request_name(request.method, request.path), REQUEST, client=client.fileno())
