"""The watcher's HTTP server."""

from __future__ import annotations

import ipaddress
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ..console import UserError, say
from ..respond.watcher import Watcher
from . import access
from .metrics import CONTENT_TYPE, Metrics

UNHEALTHY_AFTER_S = 60.0
MAX_CONNECTIONS = 64

_TEXT = "text/plain; charset=utf-8"
_PUBLIC = ("/metrics", "/healthz")
_PAGES = ("/", "/job", "/incident", "/incident.json")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Request:
    path: str
    query: dict[str, str]
    viewer: int = access.EVERYONE

    def may_see(self, uid: int) -> bool:
        return self.viewer in (access.EVERYONE, uid)


class HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


# A route gives the content type and the body.
Route = Callable[[Request], tuple[str, bytes]]


def serve(address: str, watcher: Watcher, token: str | None, api: dict[str, Route]) -> str:
    """Serves from background threads until the process ends. Returns the URL, with the port that was given out.

    The routes of `api` are only for those who may see every user's jobs.
    """
    metrics = Metrics(watcher)

    def health(request: Request) -> tuple[str, bytes]:
        if (age := time.monotonic() - watcher.looked_at) > UNHEALTHY_AFTER_S:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, f"the watcher's last round was {age:.0f} s ago")
        return _TEXT, b"ok\n"

    def page(request: Request) -> tuple[str, bytes]:
        from .pages.site import respond  # Jinja is slow to import, and most watchers are only scraped

        return respond(request, watcher)

    routes: dict[str, Route] = {
        "/metrics": lambda request: (CONTENT_TYPE, metrics.text()),
        "/healthz": health,
        **dict.fromkeys(_PAGES, page),
        **api,
    }
    host, _, port = address.rpartition(":")
    host = host or "127.0.0.1"
    try:
        server = _Server(host.strip("[]"), int(port), routes, token)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot listen on {address}: {reason}. Give --listen another address.") from None
    if not server.on_loopback and not token:
        say(f"{host} is not loopback, so only /metrics and /healthz answer until HANGSAFE_TOKEN gives a token")
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()
    return f"http://{host}:{server.server_address[1]}"


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int, routes: dict[str, Route], token: str | None) -> None:
        self.routes = routes
        self.token = token
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._room = threading.BoundedSemaphore(MAX_CONNECTIONS)
        super().__init__((host, port), _Handler)
        self.on_loopback = ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(timeout=1)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._room.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        try:
            super().handle()
        except OSError:
            pass  # a scraper that gave up is not worth a traceback in the job's output

    def do_GET(self) -> None:
        status: int = HTTPStatus.OK
        try:
            content_type, body = self._answer()
        except HttpError as error:
            status, content_type, body = error.status, _TEXT, f"{error}\n".encode(errors="replace")
        except Exception as error:  # the job shares this stderr, so the asker is the one to be told
            status, content_type, body = HTTPStatus.INTERNAL_SERVER_ERROR, _TEXT, f"{error!a}\n".encode()
        self.send_response(status)
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="hangsafe: any user name, and the token as password"')
        for name, value in {"Content-Type": content_type, "Content-Length": str(len(body)), **_HEADERS}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def _answer(self) -> tuple[str, bytes]:
        try:
            url = urlsplit(self.path)
        except ValueError:
            raise HttpError(HTTPStatus.BAD_REQUEST, "that is not a URL") from None
        viewer = access.EVERYONE if url.path in _PUBLIC else self._viewer()
        if url.path not in self.server.routes:
            raise HttpError(HTTPStatus.NOT_FOUND, "there is no such page; try / or /metrics")
        if viewer != access.EVERYONE and url.path not in _PAGES:
            raise HttpError(HTTPStatus.UNAUTHORIZED, "this needs the token")
        return self.server.routes[url.path](Request(url.path, dict(parse_qsl(url.query)), viewer))

    def _viewer(self) -> int:
        if access.has_token(self.headers.get("Authorization", ""), self.server.token):
            return access.EVERYONE
        if self.server.on_loopback and access.names_loopback(self.headers.get("Host", "")):
            if (viewer := access.local_viewer(self.connection)) is not None:
                return viewer
        how = "send `Authorization: Bearer TOKEN`" if self.server.token else "start the watcher with HANGSAFE_TOKEN set"
        raise HttpError(HTTPStatus.UNAUTHORIZED, f"this needs the token: {how}")

    def log_message(self, format: str, *args: object) -> None:
        pass
