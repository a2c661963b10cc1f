"""Gives this host's ranks to its peers, and fetches theirs. Nothing is sent while no wait is old."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

from hangsafe._diagnosis.facts import Abroad, Seen

from . import wire

ROUTE = "/api/v1/ranks"

_INTEREST_S = 1.5  # how long one request keeps a world's snapshots coming
_FRESH_WAIT_S = 0.5  # how long an answer waits for the watcher's next look
_TIMEOUT_S = 1.5
_PAUSE_S = 0.1
_STALE_S = 2.0
_WARM_UP_S = 4.0  # for a peer's watcher to make its first snapshot
_GIVE_UP_S = 20.0  # a peer's watcher pauses while it takes stacks
_MOST_BYTES = 64 << 20
_MOST_OFFERS = 256
_MOST_WORLDS = 64


@dataclass
class _Offer:
    worlds: set[str]
    made: float
    text: str  # JSON, made on the watcher's thread, which owns the nodes
    final: bool  # all its ranks have ended, so it cannot go stale


class Exchange:
    def __init__(self) -> None:
        self.peers: list[_Peer] = []
        self._identity = os.urandom(8).hex()
        self._changed = threading.Condition()
        self._offers: dict[int, _Offer] = {}
        self._rounds = itertools.count(1)
        self._asked: dict[str, float] = {}  # by a peer
        self._waiting_abroad: dict[str, float] = {}
        self._wanted: dict[str, tuple[float, bool]] = {}  # by us, and whether a rank here waits

    def connect(self, addresses: Iterable[str], token: str | None) -> None:
        self.peers = [_Peer(self, address, token) for address in addresses]

    # For the watcher's loop.

    def asked_for(self) -> set[str]:
        with self._changed:
            return _recent(self._asked)

    def offer(self, source: int, worlds: set[str], processes: list[Seen], reports: bool, final: bool) -> None:
        part = {"source": source, "round": next(self._rounds), "reports": reports and bool(self.peers), "final": final}
        text = json.dumps({**part, "made_ns": time.monotonic_ns(), "processes": wire.encode(processes)})
        with self._changed:
            self._offers.pop(source, None)
            self._offers[source] = _Offer(worlds, time.monotonic(), text, final)
            if len(self._offers) > _MOST_OFFERS:
                del self._offers[next(iter(self._offers))]
            self._changed.notify_all()

    def abroad(self, world: str, waiting: bool) -> Abroad:
        """Never blocks. `waiting` says that a rank here has an old wait, which makes the peers look too."""
        found = Abroad()
        with self._changed:
            if waiting or world in _recent(self._waiting_abroad):
                self._wanted[world] = (time.monotonic(), waiting)
                self._changed.notify_all()
        for peer in self.peers:
            peer.add_to(found, world)
        return found

    # For the server's threads.

    def answer(self, worlds: list[str], waiting: list[str]) -> bytes:
        asked, worlds = time.monotonic(), worlds[:_MOST_WORLDS]
        with self._changed:
            self._asked = {name: self._asked[name] for name in _recent(self._asked)} | dict.fromkeys(worlds, asked)
            self._waiting_abroad = {name: at for name, at in self._waiting_abroad.items() if name in self._asked}
            self._waiting_abroad.update(dict.fromkeys(set(waiting) & set(worlds), asked))

            def offers() -> list[_Offer]:
                current = [each for each in self._offers.values() if each.final or asked - each.made < 2 * _GIVE_UP_S]
                return [offer for offer in current if offer.worlds.intersection(worlds)]

            self._changed.wait_for(lambda: any(offer.made > asked for offer in offers()), _FRESH_WAIT_S)
            parts = ",".join(offer.text for offer in offers())
        head = json.dumps({"version": wire.VERSION, "watcher": self._identity, "now_ns": time.monotonic_ns()})
        return f'{head[:-1]}, "parts": [{parts}]}}'.encode()

    # For the peers' threads.

    def next_question(self) -> dict[str, bool]:
        with self._changed:
            while True:
                now = time.monotonic()
                self._wanted = {name: each for name, each in self._wanted.items() if now - each[0] < _INTEREST_S}
                if self._wanted:
                    return {name: waiting for name, (_, waiting) in self._wanted.items()}
                self._changed.wait()

    def is_self(self, watcher: str) -> bool:
        return watcher == self._identity


@dataclass(frozen=True)
class _Answer:
    at: float
    worlds: dict[str, float]  # since when each has been asked for without a break
    parts: dict[int, tuple[wire.Part, bool]] = field(default_factory=dict)  # with whether it is final
    problem: str = ""


class _Peer:
    def __init__(self, exchange: Exchange, address: str, token: str | None) -> None:
        self._exchange, self._address, self._token = exchange, address, token
        self._decoder: wire.Decoder | None = None
        self._answer = _Answer(0.0, {})
        self._is_self = False  # a hosts file names every host
        threading.Thread(target=self._run, name=f"peer {address}", daemon=True).start()

    def add_to(self, found: Abroad, world: str) -> None:
        answer, now = self._answer, time.monotonic()
        if self._is_self:
            return
        if world not in answer.worlds or now - answer.at > _STALE_S + _TIMEOUT_S:
            found.pending = True
            return
        if answer.problem:
            found.unreachable[self._address] = answer.problem
            return
        asked_for = now - answer.worlds[world]
        parts = [(part, final) for part, final in answer.parts.values() if part.has(world)]
        found.pending |= not parts and asked_for < _WARM_UP_S
        for part, final in parts:
            age = 0.0 if final else now - part.made_ns / 1e9
            if min(age, asked_for) > _GIVE_UP_S:
                found.unreachable[self._address] = "its watcher has stopped looking"
            elif age > _STALE_S:
                found.pending = True
            else:
                # Ranks that have ended cannot change, so one read of them is enough.
                copies = [dataclasses.replace(each, confirmed=each.confirmed or final) for each in part.processes]
                found.processes += copies
                found.reporting += copies if part.reports else []

    def _run(self) -> None:
        failures = 0
        while not self._is_self:
            question = self._exchange.next_question()
            now = time.monotonic()
            earlier = self._answer.worlds if now - self._answer.at < _STALE_S else {}
            worlds = {name: earlier.get(name, now) for name in question}
            try:
                self._answer, failures = self._decode(self._fetch(question), worlds), 0
            except Exception as error:  # whatever the other end sends, this thread must go on
                failures += 1
                if failures > 1 or not self._answer.parts:  # one lost answer is not yet a lost host
                    problem = getattr(error, "strerror", None) or str(error) or type(error).__name__
                    self._answer = _Answer(time.monotonic(), worlds, problem=problem)
            time.sleep(_PAUSE_S * (1 + len(self._exchange.peers) / 32))

    def _fetch(self, question: dict[str, bool]) -> Any:
        import http.client  # slow to import, and it uses no proxy and follows no redirect

        query = {"worlds": ",".join(question), "waiting": ",".join(name for name in question if question[name])}
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        connection = http.client.HTTPConnection(self._address, timeout=_TIMEOUT_S)
        try:
            connection.request("GET", f"{ROUTE}?{urlencode(query)}", headers=headers)
            response = connection.getresponse()
            if response.status in (401, 403):
                raise ValueError("its watcher refuses our token")
            if response.status != 200:
                raise ValueError(f"it answers with HTTP status {response.status}")
            return json.loads(response.read(_MOST_BYTES))
        finally:
            connection.close()

    def _decode(self, sent: Any, worlds: dict[str, float]) -> _Answer:
        if sent["version"] != wire.VERSION:
            raise ValueError(f"it speaks version {sent['version']!r}, and this hangsafe version {wire.VERSION}")
        self._is_self = self._exchange.is_self(sent["watcher"])
        if self._decoder is None or self._decoder.watcher != sent["watcher"]:
            self._decoder = wire.Decoder(self._address, sent["watcher"])
        self._decoder.set_clock(sent["now_ns"], time.monotonic_ns())
        parts = {}
        for data in sent["parts"]:
            earlier = self._answer.parts.get(data["source"], (None,))[0]
            parts[data["source"]] = (self._decoder.part(data, earlier), bool(data["final"]))
        return _Answer(time.monotonic(), worlds, parts)


def _recent(times: dict[str, float]) -> set[str]:
    now = time.monotonic()
    return {name for name, at in times.items() if now - at < _INTEREST_S}


# A process has one server and one list of peers, however many jobs it watches.
EXCHANGE = Exchange()
