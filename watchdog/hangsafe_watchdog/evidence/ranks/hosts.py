"""One job's ties to other hosts, whether those were listed or are found."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable
from dataclasses import replace

from hangsafe._diagnosis.facts import Abroad, Seen
from hangsafe._diagnosis.published import Incident
from hangsafe._diagnosis.ranks.records import Member
from hangsafe._diagnosis.report import Stack

from ...console import say
from .exchange import LISTED, Exchange, StacksOf
from .links import Hub, Link, Order, Spoke

_SETTLE_S = 1.0  # for which some ranks must be missing here, since a host's own start one after another
_LINGER_S = 30.0  # for which a link outlasts its ranks, so that the other hosts can learn how they ended

_numbers = itertools.count(1)


class Hosts:
    token: str | None = None  # set by `--peers auto`, for all of this process's jobs

    def __init__(self, job_name: str, first_host: str, stacks_of: StacksOf) -> None:
        """`first_host` is where rank 0 runs by the job's variables, for ranks that do not say."""
        self._first_host = first_host
        self._name, self._stacks_of, self._number = job_name, stacks_of, next(_numbers)
        self._links: dict[str, Link] = {}
        self._spread: dict[str, tuple[float, float]] = {}  # when each world was first and last seen to be
        self._said: set[str] = set()

    @property
    def is_linked(self) -> bool:
        return bool(LISTED.peers or self._links)

    @property
    def hubs(self) -> list[Hub]:
        return [link for link in self._links.values() if isinstance(link, Hub)]

    @property
    def spokes(self) -> list[Spoke]:
        return [link for link in self._links.values() if isinstance(link, Spoke)]

    @property
    def has_orders(self) -> bool:
        return any(spoke.orders for spoke in self.spokes)

    def follow(self, members: Iterable[Member], ended: Iterable[Member]) -> None:
        """Takes the ranks that run here and those that did, and links the worlds that have ranks elsewhere."""
        now, worlds = time.monotonic(), dict[str, list[Member]]()
        for member in members:
            worlds.setdefault(member.world, []).append(member)
        seen = {name: {each.rank for each in here} for name, here in worlds.items()}
        for member in ended if any(len(seen[name]) < here[0].size for name, here in worlds.items()) else ():
            seen.get(member.world, set()).add(member.rank)
        for name, here in worlds.items():
            if len(seen[name]) < here[0].size:
                first, _ = self._spread.get(name, (now, now))
                self._spread[name] = first, now
                lowest = min(here, key=lambda member: member.rank)
                lowest = replace(lowest, first_host=lowest.first_host or self._first_host)
                if self.token and lowest.first_host and not LISTED.peers:
                    self._link(lowest, self.token, has_first=0 in seen[name])
                elif lowest.rank == 0 and lowest.state == "joined" and now - first >= _SETTLE_S and not LISTED.peers:
                    self._say_unlinked(lowest, len(seen[name]))
        for name, (_, last) in list(self._spread.items()):
            if now - last > _LINGER_S or (name in worlds and last != now):
                del self._spread[name]
                self._unlink(name)

    def close(self) -> None:
        for name in list(self._links):
            self._unlink(name)

    def asked_for(self) -> set[str]:
        return {world for exchange in self._exchanges() for world in exchange.asked_for()}

    def abroad(self, world: str, waiting: bool) -> Abroad:
        """Each NCCL communicator is a world too, and goes by the link of the ranks' own."""
        return (self._links.get(world) or next(reversed(self._links.values()), LISTED)).abroad(world, waiting)

    def offer(self, processes: list[Seen], reports: bool, final: bool) -> None:
        """Gives the other hosts this one's ranks, if they ask."""
        worlds = {node.name for seen in processes for node in seen.nodes if node.kind == "world"}
        for exchange in self._exchanges():
            if final or worlds & exchange.asked_for():
                exchange.offer(self._number, worlds, processes, reports, final, self._stacks_of)

    def stacks(self, member: Member) -> list[Stack]:
        """Of a rank on another host. Raises OSError or ValueError."""
        peers = [peer for exchange in self._exchanges() for peer in exchange.peers if peer.name == member.host]
        return [stack for peer in peers for stack in peer.stacks(member.world, member.rank)]

    def told(self) -> list[tuple[str, Incident]]:
        """What the watchers of rank 0 have reported, each with its host."""
        return [(spoke.host, each) for spoke in self.spokes if (news := spoke.news) for each in news.incidents]

    def take_orders(self) -> list[tuple[str, Order]]:
        """Each with its world."""
        return [(spoke.world, spoke.orders.pop(0)) for spoke in self.spokes for _ in range(len(spoke.orders))]

    def _exchanges(self) -> list[Exchange]:
        return [LISTED, *(link.exchange for link in self._links.values())]

    def _link(self, lowest: Member, token: str, has_first: bool) -> None:
        name, link = lowest.world, self._links.get(lowest.world)
        if isinstance(link, Spoke) and not has_first:
            link.rank = lowest.rank
        elif not isinstance(link, Hub):
            self._unlink(name)
            where = name, lowest.first_host, token
            try:
                self._links[name] = Hub(*where) if has_first else Spoke(*where, lowest.rank)
            except OSError as error:
                self._say_once(f"--peers auto cannot listen for the other hosts of {self._name}: {error.strerror}")

    def _say_unlinked(self, first: Member, count: int) -> None:
        how = "--peers auto" if first.first_host else "--listen 0.0.0.0:9787 --peers HOST,..."
        self._say_once(
            f"only {count} of the {first.size} ranks of {self._name} are watched from here, so a hang among them "
            f"cannot be named. To link its hosts, give the watcher on each `{how}` and the same HANGSAFE_TOKEN."
        )

    def _unlink(self, name: str) -> None:
        if link := self._links.pop(name, None):
            link.close()

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)
