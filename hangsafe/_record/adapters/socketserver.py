"""socketserver and http.server, and with them wsgiref and Flask's own server: a request is a piece of work."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hangsafe._base import marks
from hangsafe._record.agent import spans
from hangsafe._record.agent.wrapping import around, guarded

if TYPE_CHECKING:
    from collections.abc import Callable

_ON_THE_SIDE = "_hangsafe_on_the_side"
_STREAMS = ("chunked", "text/event-stream", "multipart/x-mixed-replace")


def install(module: Any) -> None:
    spans.span_during(module.BaseServer, "serve_forever", _serving)
    spans.span_during(module.BaseServer, "finish_request", _request)


def install_http(module: Any) -> None:
    """A connection may carry many requests."""
    around(module.BaseHTTPRequestHandler, "parse_request", _parse_request)
    around(module.BaseHTTPRequestHandler, "handle_one_request", _handle_one_request)
    around(module.BaseHTTPRequestHandler, "send_header", _send_header)


def _serving(server: object, *_: object) -> spans.Span:
    span = spans.serving()
    vars(server)[_ON_THE_SIDE] = span.role == marks.SERVICE
    return span


def _request(server: Any, request: Any, *_: object) -> spans.Span:
    if vars(server).get(_ON_THE_SIDE):
        return spans.housekeeping()
    name = f"a request to {getattr(server.RequestHandlerClass, '__name__', 'the server')}"
    return spans.Span(name, marks.REQUEST, client=request.fileno() if hasattr(request, "fileno") else -1)


def _own_span(handler: Any) -> spans.Span | None:
    span = spans.current.get()
    return span if span and span.role in marks.WORK and hasattr(handler.server, "finish_request") else None


def _parse_request(real: Callable[..., bool], handler: Any) -> bool:
    is_parsed = real(handler)
    if is_parsed and (span := guarded(_own_span, handler)):
        span.end()
        span.name, span.role = spans.request_name(handler.command, handler.path), marks.REQUEST
        span.begin()
    return is_parsed


def _handle_one_request(real: Callable[..., None], handler: Any) -> None:
    real(handler)
    if span := guarded(_own_span, handler):
        span.end()


def _send_header(real: Callable[..., None], handler: Any, keyword: str, value: object) -> None:
    real(handler, keyword, value)
    if type(value) is str and value.startswith(_STREAMS) and (span := guarded(_own_span, handler)):
        spans.stream(span)
