"""A small HTTP server, for the pages and metrics and for the exchange between hosts."""

from __future__ import annotations

import base64
import contextlib
import hmac
import ipaddress
import os
import socket
import socketserver
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl, urlsplit

MAX_CONNECTIONS = 256
TEXT = "text/plain; charset=utf-8"
JSON = "application/json"
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


@dataclass(frozen=True)
class Request:
    path: str
    query: dict[str, str]
    headers: Message
    connection: socket.socket

    def has_token(self, token: str | None) -> bool:
        """As a bearer token, or as the password that a browser asks for."""
        scheme, _, credentials = self.headers.get("Authorization", "").partition(" ")
        offered = credentials.strip().encode("latin-1", "replace")
        if scheme.lower() == "basic":
            try:
                offered = base64.b64decode(offered).partition(b":")[2]
            except ValueError:
                return False
        elif scheme.lower() != "bearer":
            return False
        return bool(token) and hmac.compare_digest(offered, os.fsencode(token or ""))


@dataclass(frozen=True)
class Response:
    content_type: str
    body: bytes
    status: int = HTTPStatus.OK
    headers: dict[str, str] = field(default_factory=dict)


def refusal(status: int, reason: str) -> Response:
    return Response(TEXT, f"{reason}\n".encode(errors="replace"), status)


class Server(socketserver.ThreadingTCPServer):
    """Answers from background threads once it is started. Raises OSError if it cannot listen."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, answer: Callable[[Request], Response]) -> None:
        self.answer = answer
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.dawdlers: dict[socket.socket, None] = {}  # those that are being waited for, oldest first
        super().__init__((host, port), _Handler)
        address, self.port = self.socket.getsockname()[:2]
        self.on_loopback = ipaddress.ip_address(address).is_loopback

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(1,), name="http", daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """A newcomer is never kept waiting: the client that has been slow for longest makes room."""
        for oldest in list(self.dawdlers)[: -MAX_CONNECTIONS + 1]:
            self.dawdlers.pop(oldest, None)
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self.dawdlers[request] = None
        return True

    def close_request(self, request: Any) -> None:
        self.dawdlers.pop(request, None)
        super().close_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # a scraper that gave up is not worth a traceback in the job's output
            super().handle()

    def do_GET(self) -> None:
        self.server.dawdlers.pop(self.connection, None)
        response = self._response()
        self.server.dawdlers[self.connection] = None
        self.send_response(response.status)
        headers = {"Content-Type": response.content_type, "Content-Length": len(response.body), **_HEADERS}
        for name, value in (headers | response.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body)

    do_HEAD = do_GET

    def _response(self) -> Response:
        try:
            url = urlsplit(self.path)
        except ValueError:
            return refusal(HTTPStatus.BAD_REQUEST, "that is not a URL")
        try:
            return self.server.answer(Request(url.path, dict(parse_qsl(url.query)), self.headers, self.connection))
        except Exception as error:  # the job shares this stderr, so the asker is the one to be told
            return refusal(HTTPStatus.INTERNAL_SERVER_ERROR, ascii(error))

    def log_message(self, format: str, *args: object) -> None:
        pass
