"""`--peers auto`: the watchers of one world, as a star around the one that has rank 0.

That one is the hub. It listens on a port that follows from the world's name, on the host that every rank was given to
meet at. Each other watcher is a spoke: it calls in, the hub fetches its ranks and judges the whole job, and the spoke
shows and acts on what the hub tells it. So traffic grows with the number of hosts, and not with its square.
"""

from __future__ import annotations

import dataclasses
import hmac
import json
import os
import threading
import time
import zlib
from dataclasses import dataclass, field
from http import HTTPStatus

from hangsafe._base.launchers import is_loopback
from hangsafe._diagnosis.decoding import decode
from hangsafe._diagnosis.facts import Abroad
from hangsafe._diagnosis.published import Incident

from ...console import say
from ...http_server import JSON, Request, Response, Server, refusal
from . import wire
from .exchange import ROUTES, Exchange, Peer, fetch, reason_for

JOIN = "/api/v1/join"
PORTS = range(61000, 65000)  # above those that Linux gives out by itself

_PORTS_TRIED = 3
_CALL_S = 0.4  # between a spoke's calls while a wait is old or a hang is open
_IDLE_CALL_S = 5.0  # so that a hub that has started again learns of every spoke
_TIMEOUT_S = 2.0
_ORDER_S = 3.0
_COMPLAIN_AFTER_S = 15.0


@dataclass
class Order:
    incident: Incident
    action: str  # "raise" or "kill"


@dataclass
class News:
    """The hub's answer to a call."""

    incidents: list[Incident] = field(default_factory=list)  # those that it has reported
    order: Order | None = None
    slack: float = 0.0


class Link:
    """Raises OSError if it cannot listen."""

    def __init__(self, world: str, host: str, token: str, ports: list[int]) -> None:
        self.world, self.host, self.exchange = world, host, Exchange()
        # A job chooses the host that is called, so what is sent there must be good for that job and host alone.
        self._key = hmac.new(os.fsencode(token), os.fsencode(f"{world} {host}"), "sha256").hexdigest()
        interfaces = "::" if ":" in host else "127.0.0.1" if is_loopback(host) else "0.0.0.0"
        for port in ports:
            try:
                self._server = Server(interfaces, port, self._guarded)
                break
            except OSError:
                if port == ports[-1]:
                    raise
        self._server.start()

    def close(self) -> None:
        self.exchange.drop(self.exchange.peers)
        threading.Thread(target=self._server.stop, daemon=True).start()

    def abroad(self, world: str, waiting: bool) -> Abroad:
        return self.exchange.abroad(world, waiting or self.world in self.exchange.asked_for())

    def _guarded(self, request: Request) -> Response:
        if not request.has_token(self._key):
            return refusal(HTTPStatus.UNAUTHORIZED, "this needs the token")
        return self._answer(request)

    def _answer(self, request: Request) -> Response:
        if request.path not in ROUTES:
            return refusal(HTTPStatus.NOT_FOUND, "there is no such route")
        return Response(JSON, self.exchange.answer(request.path, request.query))


class Hub(Link):
    def __init__(self, world: str, host: str, token: str) -> None:
        self.incidents: list[Incident] = []
        self._order: Order | None = None
        self._ordered = ""  # the last order's incident
        self._spokes: dict[str, Peer] = {}  # by their lowest rank, which a watcher that starts again has too
        self._unordered: set[str] = set()
        self._changed = threading.Condition()
        super().__init__(world, host, token, _ports_of(world))

    def order(self, incident: Incident, action: str) -> None:
        """Returns once every spoke has heard, or has had the time to: acting here may end this process."""
        with self._changed:
            if self._ordered != incident.id:
                self._order, self._ordered, self._unordered = Order(incident, action), incident.id, set(self._spokes)
                self._changed.wait_for(lambda: not self._unordered, _ORDER_S + self.exchange.slack)
                self._order = None

    def _answer(self, request: Request) -> Response:
        if request.path != JOIN:
            return super()._answer(request)
        rank, host = request.query["rank"], request.connection.getpeername()[0].removeprefix("::ffff:")
        address = _address(host, int(request.query["port"]))
        with self._changed:
            if rank not in self._spokes or self._spokes[rank].address != address:
                old = [key for key, peer in self._spokes.items() if key == rank or peer.address == address]
                self.exchange.drop([self._spokes.pop(key) for key in old])
                self._spokes[rank] = Peer(self.exchange, address, self._key, f"{request.query['host'][:64]} ({host})")
                self.exchange.peers = list(self._spokes.values())
            news = News(self.incidents, self._order, self.exchange.slack)
            if request.query.get("heard") == self._ordered:
                self._unordered.discard(rank)
                self._changed.notify_all()
        if request.query.get("waiting"):
            self.exchange.note_interest([self.world], [self.world])
        return Response(JSON, json.dumps({"version": wire.VERSION, **dataclasses.asdict(news)}).encode())


class Spoke(Link):
    def __init__(self, world: str, host: str, token: str, rank: int) -> None:
        super().__init__(world, host, token, [0])
        self.rank = rank  # the lowest here
        self.news: News | None = None  # None while the hub does not answer
        self.orders: list[Order] = []  # for the watcher to take
        self._addresses = [_address(host, port) for port in _ports_of(world)]
        self._problem, self._heard = "", ""
        self._has_joined = False
        self._waited_at = -_IDLE_CALL_S
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="spoke", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        super().close()

    def abroad(self, world: str, waiting: bool) -> Abroad:
        """A hub that never answered may only lack a watcher, which says nothing of its ranks."""
        if waiting:
            self._waited_at = time.monotonic()
        if self.news:
            return Abroad(pending=True)
        return Abroad(unreachable={self.host: self._problem} if self._has_joined else {})

    def _run(self) -> None:
        complain_at, called_at, failures = time.monotonic() + _COMPLAIN_AFTER_S, 0.0, 0
        while not self._closed.wait(_CALL_S + (self.news.slack / 4 if self.news else 0)):
            now, news = time.monotonic(), self.news
            waiting = now - self._waited_at < _TIMEOUT_S
            if news and not (waiting or failures or self.exchange.asked_for() or now - called_at > _IDLE_CALL_S):
                if not news.order and all(each.state != "open" for each in news.incidents):
                    continue
            called_at, failures = now, 0 if self._call(waiting) else failures + 1
            if failures > 1:  # one lost answer is not yet a lost host
                self.news = None
            if not self._has_joined and now > complain_at:
                complain_at = float("inf")
                say(f"--peers auto cannot link with rank 0's watcher on {self.host}: {self._problem}. It keeps trying.")
            if not self._has_joined and complain_at == float("inf"):
                self._closed.wait(_IDLE_CALL_S)

    def _call(self, waiting: bool) -> bool:
        query = {"rank": self.rank, "port": self._server.port, "host": os.uname().nodename, "heard": self._heard}
        query |= {"waiting": 1} if waiting else {}
        timeout, problems = _TIMEOUT_S + (self.news.slack if self.news else 0), []
        for address in self._addresses:
            try:
                news: News = decode(News, fetch(address, JOIN, query, self._key, timeout), "its answer")
            except (OSError, ValueError) as error:
                problems.append(error)
                if isinstance(error, (ValueError, ConnectionRefusedError)):  # the host is there, so try the next port
                    continue
                break
            self._addresses.sort(key=lambda each: each != address)
            self.news, self._has_joined = news, True
            if (order := news.order) and order.incident.id != self._heard:
                self._heard = order.incident.id
                self._call(waiting)  # says that it has heard, before this process can end for it
                self.orders.append(order)
            return True
        self._problem = reason_for(min(problems, key=lambda error: isinstance(error, OSError)))
        return False


def _ports_of(world: str) -> list[int]:
    return [PORTS[zlib.crc32(f"{world} {number}".encode()) % len(PORTS)] for number in range(_PORTS_TRIED)]


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
