"""The watcher's HTTP server."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, generate_latest

from .console import UserError
from .metrics import WatcherCollector
from .watcher import Watcher

# A route gives the content type and the body.
Route = Callable[[], tuple[str, bytes]]


def serve(address: str, watcher: Watcher) -> str:
    """Serves from background threads until the process ends. Returns the URL, with the port that was given out."""
    registry = CollectorRegistry()
    registry.register(WatcherCollector(watcher))
    routes: dict[str, Route] = {
        "/metrics": lambda: ("text/plain; version=0.0.4; charset=utf-8", generate_latest(registry)),
    }
    host, _, port = address.rpartition(":")
    host = host or "127.0.0.1"
    try:
        server = _Server(host.strip("[]"), int(port), routes)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot listen on {address}: {reason}. Give --listen another address.") from None
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()
    return f"http://{host}:{server.server_address[1]}"


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, routes: dict[str, Route]) -> None:
        self.routes = routes
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            pass  # a scraper that gave up is not worth a traceback in the job's output

    def do_GET(self) -> None:
        route = self.server.routes.get(urlsplit(self.path).path)
        if route is None:
            self.send_error(HTTPStatus.NOT_FOUND, explain=f"Try {', '.join(self.server.routes)}")
            return
        content_type, body = route()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
