"""The watcher's routes, and who may have each."""

from __future__ import annotations

import threading
import time
from dataclasses import replace
from http import HTTPStatus

from ..console import UserError, say
from ..evidence.ranks import exchange
from ..http_server import JSON, TEXT, Request, Response, Server, refusal
from ..respond.watcher import Watcher
from . import access
from .metrics import CONTENT_TYPE, Metrics

UNHEALTHY_AFTER_S = 60.0

_PAGES = ("/", "/job", "/incident", "/incident.json", "/incident.html", "/login")
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="hangsafe: any user name, and the token as password"'}


def serve(address: str, watcher: Watcher, token: str | None) -> str:
    """Serves from background threads until the process ends. Returns the URL, with the port that was given out."""
    metrics, one_page_at_a_time = Metrics(watcher), threading.Lock()

    def answer(request: Request) -> Response:
        if request.path == "/metrics":
            return Response(CONTENT_TYPE, metrics.text())
        if request.path == "/healthz":
            if (age := time.monotonic() - watcher.looked_at) > UNHEALTHY_AFTER_S:
                return refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"the watcher's last round was {age:.0f} s ago")
            return Response(TEXT, b"ok\n")
        response = private(request, access.viewer_of(request, token, server.on_loopback))
        asks = token and response.status == HTTPStatus.UNAUTHORIZED
        return replace(response, headers=response.headers | _CHALLENGE) if asks else response

    def private(request: Request, viewer: int | None) -> Response:
        if viewer is not None and request.path not in (*_PAGES, *exchange.ROUTES):
            return refusal(HTTPStatus.NOT_FOUND, "there is no such page; try / or /metrics")
        if viewer is None or (viewer != access.EVERYONE and request.path not in _PAGES):
            how = "send `Authorization: Bearer TOKEN`" if token else "start the watcher with HANGSAFE_TOKEN set"
            return refusal(HTTPStatus.UNAUTHORIZED, f"this needs the token: {how}")
        if request.path in exchange.ROUTES:
            return Response(JSON, exchange.LISTED.answer(request.path, request.query))
        from .pages.site import respond  # Jinja is slow to import, and most watchers are only scraped

        with one_page_at_a_time:  # or a crowd of readers would leave no time for watching
            return respond(request, watcher, viewer, bool(token))

    host, _, port = address.rpartition(":")
    host = host or "127.0.0.1"
    try:
        server = Server(host.strip("[]"), int(port), answer)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot listen on {address}: {reason}. Give --listen another address.") from None
    if not server.on_loopback and not token:
        say(f"{host} is not loopback, so only /metrics and /healthz answer until HANGSAFE_TOKEN gives a token")
    server.start()
    return f"http://{host}:{server.port}"
