"""Gives this host's ranks to its peers, and fetches theirs. Nothing is sent while no wait is old."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

from hangsafe._diagnosis.decoding import decode
from hangsafe._diagnosis.facts import Abroad, Seen
from hangsafe._diagnosis.report import Stack

from . import wire

RANKS, STACKS = ROUTES = "/api/v1/ranks", "/api/v1/stacks"

_INTEREST_S = 1.5  # how long one request keeps a world's snapshots coming
_FRESH_WAIT_S = 0.5  # how long an answer waits for the watcher's next look
_TIMEOUT_S = 1.5
_PAUSE_S = 0.1
_STALE_S = 2.0
_WARM_UP_S = 4.0  # for a peer's watcher to make its first snapshot
_GIVE_UP_S = 20.0  # a peer's watcher pauses while it takes stacks
_STACKS_TIMEOUT_S = 4.0
_PEERS_A_SECOND = 64  # how many answers one watcher is expected to read and judge
_MOST_BYTES = 64 << 20
_MOST_OFFERS = 256
_MOST_WORLDS = 64

StacksOf = Callable[[str, int], list[Stack]]  # takes a world and a rank


@dataclass
class _Offer:
    worlds: set[str]
    made: float
    text: str  # JSON, made on the watcher's thread, which owns the nodes
    final: bool  # all its ranks have ended, so it cannot go stale
    stacks_of: StacksOf


class Exchange:
    def __init__(self) -> None:
        self.peers: list[Peer] = []
        self.identity = os.urandom(8).hex()
        self._changed = threading.Condition()
        self._offers: dict[int, _Offer] = {}
        self._rounds = itertools.count(1)
        self._asked: dict[str, float] = {}  # by a peer
        self._waiting_abroad: dict[str, float] = {}
        self._wanted: dict[str, tuple[float, bool]] = {}  # by us, and whether a rank here waits

    def connect(self, addresses: Iterable[str], token: str | None) -> None:
        self.peers = [Peer(self, address, token, address) for address in addresses]

    @property
    def slack(self) -> float:
        """Seconds by which every wait for a peer is longer, since a round takes longer with more of them."""
        return len(self.peers) / _PEERS_A_SECOND

    # For the watcher's loop.

    def asked_for(self) -> set[str]:
        with self._changed:
            return self._recent(self._asked)

    def offer(
        self, source: int, worlds: set[str], processes: list[Seen], reports: bool, final: bool, stacks_of: StacksOf
    ) -> None:
        part = {"source": source, "round": next(self._rounds), "reports": reports and bool(self.peers), "final": final}
        text = json.dumps({**part, "made_ns": time.monotonic_ns(), "processes": wire.encode(processes)})
        with self._changed:
            self._offers.pop(source, None)
            self._offers[source] = _Offer(worlds, time.monotonic(), text, final, stacks_of)
            if len(self._offers) > _MOST_OFFERS:
                del self._offers[next(iter(self._offers))]
            self._changed.notify_all()

    def abroad(self, world: str, waiting: bool) -> Abroad:
        """Never blocks. `waiting` says that a rank here has an old wait, which makes the peers look too."""
        found = Abroad()
        with self._changed:
            if waiting or world in self._recent(self._waiting_abroad):
                self._wanted[world] = (time.monotonic(), waiting)
                self._changed.notify_all()
        for peer in self.peers:
            peer.add_to(found, world)
        return found

    # For the server's threads.

    def answer(self, route: str, query: dict[str, str]) -> bytes:
        worlds, waiting = (list(filter(None, query.get(name, "").split(","))) for name in ("worlds", "waiting"))
        if route == RANKS:
            return self._ranks(worlds[:_MOST_WORLDS], waiting)
        with self._changed:
            offers = [offer for offer in self._offers.values() if offer.worlds.intersection(worlds[:1])]
        rank = int(query["rank"]) if query.get("rank", "").isdecimal() else -1
        stacks = [dataclasses.asdict(stack) for offer in offers for stack in offer.stacks_of(worlds[0], rank)]
        return json.dumps({"version": wire.VERSION, "stacks": stacks}).encode()

    def note_interest(self, worlds: list[str], waiting: list[str]) -> None:
        now = time.monotonic()
        with self._changed:
            self._asked = {name: self._asked[name] for name in self._recent(self._asked)} | dict.fromkeys(worlds, now)
            self._waiting_abroad = {name: at for name, at in self._waiting_abroad.items() if name in self._asked}
            self._waiting_abroad.update(dict.fromkeys(set(waiting) & set(worlds), now))

    def _ranks(self, worlds: list[str], waiting: list[str]) -> bytes:
        asked = time.monotonic()
        self.note_interest(worlds, waiting)
        with self._changed:

            def offers() -> list[_Offer]:
                current = [each for each in self._offers.values() if each.final or asked - each.made < 2 * _GIVE_UP_S]
                return [offer for offer in current if offer.worlds.intersection(worlds)]

            self._changed.wait_for(lambda: any(offer.made > asked for offer in offers()), _FRESH_WAIT_S)
            parts = ",".join(offer.text for offer in offers())
        head = json.dumps({"version": wire.VERSION, "watcher": self.identity, "now_ns": time.monotonic_ns()})
        return f'{head[:-1]}, "parts": [{parts}]}}'.encode()

    # For the peers' threads.

    def next_question(self, peer: Peer) -> dict[str, bool]:
        """Empty once the peer has been dropped."""
        with self._changed:
            while not peer.dropped:
                recent = self._recent({name: at for name, (at, _) in self._wanted.items()})
                self._wanted = {name: self._wanted[name] for name in recent}
                if self._wanted:
                    return {name: waiting for name, (_, waiting) in self._wanted.items()}
                self._changed.wait()
        return {}

    def drop(self, peers: list[Peer]) -> None:
        with self._changed:
            for peer in peers:
                peer.dropped = True
            self.peers = [peer for peer in self.peers if not peer.dropped]
            self._changed.notify_all()

    def _recent(self, times: dict[str, float]) -> set[str]:
        now = time.monotonic()
        return {name for name, at in times.items() if now - at < _INTEREST_S + self.slack}


@dataclass(frozen=True)
class _Answer:
    at: float
    worlds: dict[str, float]  # since when each has been asked for without a break
    parts: dict[int, tuple[wire.Part, bool]] = field(default_factory=dict)  # with whether it is final
    problem: str = ""


class Peer:
    """`name` is what reports call its host."""

    def __init__(self, exchange: Exchange, address: str, token: str | None, name: str) -> None:
        self.address, self.name, self.dropped = address, name, False
        self._exchange, self._token = exchange, token
        self._decoder: wire.Decoder | None = None
        self._answer = _Answer(0.0, {})
        self._is_self = False  # a hosts file names every host
        threading.Thread(target=self._run, name=f"peer {address}", daemon=True).start()

    def add_to(self, found: Abroad, world: str) -> None:
        answer, now, slack = self._answer, time.monotonic(), self._exchange.slack
        if self._is_self:
            return
        if world not in answer.worlds or now - answer.at > _STALE_S + _TIMEOUT_S + slack:
            found.pending = True
            return
        if answer.problem:
            found.unreachable[self.name] = answer.problem
            return
        asked_for = now - answer.worlds[world]
        parts = [(part, final) for part, final in answer.parts.values() if part.has(world)]
        found.pending |= not parts and asked_for < _WARM_UP_S + slack
        for part, final in parts:
            age = 0.0 if final else now - part.made_ns / 1e9
            if min(age, asked_for) > _GIVE_UP_S + slack:
                found.unreachable[self.name] = "its watcher has stopped looking"
            elif age > _STALE_S + slack:
                found.pending = True
            else:
                # Ranks that have ended cannot change, so one read of them is enough.
                copies = [dataclasses.replace(each, confirmed=each.confirmed or final) for each in part.processes]
                found.processes += copies
                found.reporting += copies if part.reports else []

    def stacks(self, world: str, rank: int) -> list[Stack]:
        """Raises OSError or ValueError."""
        sent = fetch(self.address, STACKS, {"worlds": world, "rank": rank}, self._token, _STACKS_TIMEOUT_S)
        stacks: list[Stack] = decode(list[Stack], sent.get("stacks"), "its answer")
        for thread in (thread for stack in stacks for thread in stack.threads):
            thread.rank, thread.host = rank, self.name
        return [stack for stack in stacks if stack.threads]

    def _run(self) -> None:
        failures = 0
        while not self._is_self and (question := self._exchange.next_question(self)):
            now = time.monotonic()
            earlier = self._answer.worlds if now - self._answer.at < _STALE_S + self._exchange.slack else {}
            worlds = {name: earlier.get(name, now) for name in question}
            try:
                self._answer, failures = self._decode(self._fetch(question), worlds), 0
            except Exception as error:  # whatever the other end sends, this thread must go on
                failures += 1
                if failures > 1 or not self._answer.parts:  # one lost answer is not yet a lost host
                    self._answer = _Answer(time.monotonic(), worlds, problem=reason_for(error))
            time.sleep(_PAUSE_S * (1 + len(self._exchange.peers) / 32))

    def _fetch(self, question: dict[str, bool]) -> Any:
        query = {"worlds": ",".join(question), "waiting": ",".join(name for name in question if question[name])}
        return fetch(self.address, RANKS, query, self._token, _TIMEOUT_S + self._exchange.slack)

    def _decode(self, sent: Any, worlds: dict[str, float]) -> _Answer:
        self._is_self = sent["watcher"] == self._exchange.identity
        if self._decoder is None or self._decoder.watcher != sent["watcher"]:
            self._decoder = wire.Decoder(self.name, sent["watcher"])
        self._decoder.set_clock(sent["now_ns"], time.monotonic_ns())
        parts = {}
        for data in sent["parts"]:
            earlier = self._answer.parts.get(data["source"], (None,))[0]
            parts[data["source"]] = (self._decoder.part(data, earlier), bool(data["final"]))
        return _Answer(time.monotonic(), worlds, parts)


def fetch(address: str, route: str, query: dict[str, Any], token: str | None, timeout: float) -> dict[str, Any]:
    """Another watcher's answer. Raises OSError or ValueError."""
    import http.client  # slow to import, and it uses no proxy and follows no redirect

    try:
        with contextlib.closing(http.client.HTTPConnection(address, timeout=timeout)) as connection:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            connection.request("GET", f"{route}?{urlencode(query)}", headers=headers)
            response = connection.getresponse()
            if response.status in (401, 403):
                raise ValueError("its watcher refuses our token")
            if response.status != 200:
                raise ValueError(f"it answers with HTTP status {response.status}")
            sent = json.loads(response.read(_MOST_BYTES))
    except (http.client.HTTPException, RecursionError) as error:
        raise ValueError(reason_for(error)) from None
    if (version := sent.get("version") if isinstance(sent, dict) else None) != wire.VERSION:
        raise ValueError(f"it speaks version {version!r}, and this hangsafe version {wire.VERSION}")
    return sent


def reason_for(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


# A process has one server and one list of peers, however many jobs it watches.
LISTED = Exchange()
