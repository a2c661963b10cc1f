"""gRPC: a handler's call is a piece of work, which a client's blocking call to that address and method waits for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._record.agent import spans
from hangsafe._record.agent.addresses import keep_connecting
from hangsafe._record.agent.threads import timeout_among
from hangsafe._record.agent.wrapping import around, guarded, is_users

if TYPE_CHECKING:
    from collections.abc import Callable


def install_server(module: Any) -> None:
    spans.span_during(module, "_serve", lambda _: spans.Span("", marks.SERVER))
    spans.span_during(module._Server, "wait_for_termination", lambda *_: spans.serving())
    spans.span_during(module, "_unary_response_in_pool", _unary)
    spans.span_during(module, "_stream_response_in_pool", lambda event, *_: _call(event, marks.CALL))


def install_async_server(module: Any) -> None:
    """Its handlers are called from native code, and are not followed."""

    def make(real: Callable[..., None], server: object, *args: Any, **kwargs: Any) -> None:
        real(server, *args, **kwargs)
        spans.takes_work(server)

    around(module.Server, "__init__", make)


def install_client(module: Any) -> None:
    def make(real: Callable[..., None], channel: object, target: object, *args: Any, **kwargs: Any) -> None:
        real(channel, target, *args, **kwargs)
        keep_connecting(channel, target)

    def call(real: Callable[..., Any], stub: Any, request: object, *args: Any, **kwargs: Any) -> Any:
        wait = guarded(_awaiting, stub, timeout_among(args, kwargs))
        return spans.call_while(wait, real, (stub, request, *args), kwargs)

    around(module.Channel, "__init__", make)
    around(module._UnaryUnaryMultiCallable, "_blocking", call)


def _awaiting(stub: Any, timeout: float | None) -> _native.Wait:
    keep_connecting(stub, stub._target.decode(errors="replace"))  # A stub may outlive its Channel.
    return spans.awaiting("gRPC", [_keys(stub._target, stub._method)], timeout)


def _keys(target: bytes, method: bytes) -> tuple[str, str]:
    """A call that has not started waits behind the others at its address."""
    address = target.decode(errors="replace").rpartition("/")[2]
    return spans.digest((address, method)), address[-48:].replace(" ", "") or "-"


def _unary(event: Any, _: object, handler: object, read: Any, *__: object) -> spans.Span:
    """A library's handler may be meant to wait, as may one that reads a stream."""
    code = getattr(handler, "__code__", None)
    is_request = code and is_users(code) and read.__name__ == "unary_request"
    return _call(event, marks.REQUEST if is_request else marks.CALL)


def _call(event: Any, role: str) -> spans.Span:
    details = event.call_details
    name = details.method.decode(errors="replace").rpartition(".")[2].lstrip("/")
    return spans.Span(f'RPC "{name[-40:]}"', role, *_keys(details.host, details.method))
