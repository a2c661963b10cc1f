"""Joins the ranks of a job, on this host and on its peers, into one graph."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

from hangsafe._diagnosis.causes import explain
from hangsafe._diagnosis.graph import Graph, Node
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.ranks.matching import World, link_ranks
from hangsafe._diagnosis.ranks.records import Member, members_of
from hangsafe._diagnosis.ranks.story import story_of
from hangsafe_watchdog.evidence.jobs import Job
from hangsafe_watchdog.evidence.journals import Journal, Journals
from hangsafe_watchdog.evidence.outside.nodes import thread_node
from hangsafe_watchdog.evidence.ranks.exchange import EXCHANGE, Abroad
from hangsafe_watchdog.evidence.ranks.later_waits import tie_to_collectives
from hangsafe_watchdog.evidence.ranks.processes import Seen, ended_rank, note_signals
from hangsafe_watchdog.evidence.ranks.unjoined import Unjoined

if TYPE_CHECKING:
    from hangsafe._native import Snapshot

_OWN_KINDS = ("meeting", "rank", "unseen-ranks")
_MOST_ENDED = 1024
_OLD_WAIT_S = 0.2
_REPORT_FIRST_S = 3.0  # for the watcher that owns an incident, before another's ranks end it

_numbers = itertools.count(1)
_by_journals: weakref.WeakKeyDictionary[Journals, weakref.ref[Ranks]] = weakref.WeakKeyDictionary()


class Ranks:
    """Comes before the outside evidence, which fills in only the threads that some wait leads to."""

    def __init__(self, job: Job, journals: Journals) -> None:
        self._job, self._journals = job, journals
        self._number = next(_numbers)
        self._unjoined = Unjoined(job)
        self._ended: dict[Path, Seen] = {}
        self._read_dead: set[Path] = set()
        self._places: dict[Path, list[Member]] = {}
        self._placed_at = 0.0
        self._local: dict[int, Seen] = {}
        self._members: list[Member] = []
        self._worlds: dict[str, World] = {}
        self._abroad: dict[str, Abroad] = {}
        self._proven: dict[object, tuple[float, str]] = {}
        _by_journals[journals] = weakref.ref(self)

    def oldest_wait(self) -> float:
        self._remember_ended()
        if EXCHANGE.peers and any(
            each.status["oldest_waits"].get("collective", 0) > _OLD_WAIT_S for each in self._journals
        ):
            return math.inf  # the peers' answers take time too
        asked = EXCHANGE.asked_for()
        if not asked:
            return 0.0
        self._place(list(self._journals))
        known = {member.world for members in self._places.values() for member in members}
        return math.inf if known & asked else 0.0

    def add_to(self, graph: Graph) -> None:
        self._remember_ended()
        _link_batches(graph)
        self._local = self._read_local(graph)
        members = [member for seen in self._everyone() for member in seen.members(graph.now_ns)]
        members += self._add_abroad(graph, members)
        members += self._unjoined.members(graph, members)
        unreachable = {name: {host: set[int]() for host in each.unreachable} for name, each in self._abroad.items()}
        self._members, self._worlds = members, link_ranks(graph, members, unreachable)

        for node in graph.nodes.values() if members else ():
            if node.kind == "unseen-ranks":
                node.data["activity"] = self._unjoined.activity if node.facts["state"] == "unjoined" else 0
                node.data["expected_for"] = float(any(each.pending for each in self._abroad.values()))
        problems = {host: why for each in self._abroad.values() for host, why in each.unreachable.items()}
        graph.notes += [f"{host} cannot be reached: {why}." for host, why in list(problems.items())[:3]]

    def complete(self, graph: Graph) -> None:
        """Once all evidence is in: tie later waits to their collectives, and give the peers what they asked for."""
        if not self._members:
            return
        tie_to_collectives(graph, self._members, self._worlds)
        for world in self._worlds.values():
            world.complete()
        note_signals(graph, self._ended.values())
        _name_loader_workers(graph, self._members)
        if EXCHANGE.asked_for() & {member.world for member in self._members if not member.host}:
            self._local = self._read_local(graph)
            self._offer()

    # This host.

    def _everyone(self) -> list[Seen]:
        return [*self._local.values(), *self._ended.values()]

    def _read_local(self, graph: Graph) -> dict[int, Seen]:
        if not any(node.kind == "world" for node in graph.nodes.values()):
            return {}
        local: dict[int, Seen] = {}
        for node in graph.nodes.values():
            if node.pid and node.kind not in _OWN_KINDS:
                local.setdefault(node.pid, Seen(node.pid, [])).nodes.append(node)
        for journal in self._journals:
            if journal.alive and (seen := local.get(journal.pid)):
                seen.pid = journal.status["pid"]
                process = journal.process and journal.process.now()
                seen.state = "stopped" if process and process.state == "T" else ""
        return local

    def _remember_ended(self) -> None:
        """A rank's journal is removed soon after its process ends, and others may come to wait for it much later."""
        dead = {journal.path: journal for journal in self._journals if not journal.alive}
        count = len(self._ended)
        for path in dead.keys() - self._read_dead:
            if seen := ended_rank(dead[path]):
                self._ended[path] = seen
        self._read_dead = set(dead)
        if len(self._ended) > count and not any(self._is_rank(journal) for journal in self._journals):
            self._local = {}
            self._offer(final=True)  # the job is about to leave this watcher's scope
        while len(self._ended) > _MOST_ENDED:
            del self._ended[next(iter(self._ended))]

    def _is_rank(self, journal: Journal) -> bool:
        return journal.alive and any(node.kind == "world" for node in _nodes_of(journal))

    def _place(self, journals: list[Journal]) -> None:
        """Which rank each journal is, for when no graph is built."""
        now = time.monotonic()
        if now - self._placed_at >= 1:
            self._placed_at = now
            self._places = {each.path: members_of(_nodes_of(each), each.status["pid"]) for each in journals}

    # Other hosts.

    def _add_abroad(self, graph: Graph, local: list[Member]) -> list[Member]:
        self._abroad = {}
        if not EXCHANGE.peers:
            return []
        waiting = any(journal.oldest_wait >= _OLD_WAIT_S for journal in self._journals) or self._has_unrecorded_wait()
        present: dict[str, set[int]] = {}
        for member in local:
            present.setdefault(member.world, set()).add(member.rank)
        spread = {member.world for member in local if member.running and len(present[member.world]) < member.size}
        members = []
        for world in spread:
            self._abroad[world] = EXCHANGE.abroad(world, waiting)
            for seen in self._abroad[world].processes:
                theirs = [member for member in seen.members(graph.now_ns) if member.world == world]
                if any(member.node and member.node.id ^ seen.salt in graph.nodes for member in theirs):
                    continue  # another watcher of this same host
                members += theirs
                if seen.state not in ("exited", "dead"):
                    graph.nodes.update((node.id, node) for node in seen.nodes)
        return members

    def _has_unrecorded_wait(self) -> bool:
        """By the previous graph, since outside evidence comes later in this one."""
        threads = [member.main for member in self._members if member.main and not member.host]
        return any(thread.wait and not thread.data.get("idle") and thread.wait["serial"] == 0 for thread in threads)

    def _offer(self, final: bool = False) -> None:
        everyone = self._everyone()
        worlds = {node.name for seen in everyone for node in seen.nodes if node.kind == "world"}
        EXCHANGE.offer(self._number, worlds, everyone, self._job.owned, final)

    # What the watcher asks.

    def defers(self, snapshot: Snapshot) -> bool:
        """A rank's own deadlock that still stands is better told with the ranks that wait behind it."""
        incident = snapshot["incident"]
        stands = incident is not None and incident["verdict"] == "deadlock" and not incident["victim"]
        alive = any(journal.alive and journal.status["pid"] == snapshot["pid"] for journal in self._journals)
        members = members_of([Node(data, snapshot["pid"]) for data in snapshot["nodes"]], snapshot["pid"])
        return stands and alive and any(member.size > 1 and not member.ended for member in members)

    def reports(self, hang: Hang) -> bool:
        """Among hosts, the watcher of the lowest rank that can be reached does."""
        if not self._abroad:
            return True
        story = story_of(hang)
        if story is None:
            return any(node.pid for node in hang.roots)
        world = story.waiters[0].member.world
        reporting = self._abroad[world].reporting if world in self._abroad else []
        theirs = [member for seen in reporting for member in seen.members(hang.graph.now_ns)]
        ours = [member for member in self._members if not member.host]
        ranked = [member for member in [*ours, *theirs] if member.world == world and member.running]
        return not ranked or not min(ranked, key=lambda member: member.rank).host

    def act(self, hang: Hang) -> None:
        """Tell every rank here that can be told. Their communicators are of no more use, waiting or not."""
        story = story_of(hang)
        if hang.verdict != "deadlock" or story is None:
            return
        if hang.identity not in self._proven:
            self._proven = {hang.identity: (time.monotonic(), explain(hang)[0])}
        since, message = self._proven[hang.identity]
        if not self.reports(hang) and time.monotonic() - since < _REPORT_FIRST_S:
            return
        worlds = {waiter.member.world for waiter in story.waiters}
        journals = {journal.pid: journal for journal in self._journals if journal.alive}
        for member in self._members:
            for wait in filter(None, (thread.wait for thread in member.threads)):
                if member.world in worlds and wait["kind"] == "abort" and member.pid in journals:
                    with contextlib.suppress(OSError, ValueError):
                        journals[member.pid].reader.fail_wait(wait["serial"], message)

    def facts(self) -> dict[str, object]:
        """Seconds that each rank has waited in collectives."""
        waited = [each for each in self._journals if each.alive and "collective" in each.status["wait_durations"]]
        if any(each.path not in self._places for each in waited):
            self._place(waited)
        seconds = {
            members[-1].rank: each.status["wait_durations"]["collective"]["seconds"]
            for each in waited
            if (members := self._places.get(each.path))
        }
        return {"collective_waits": seconds} if seconds else {}


class RanksCompleted:
    """The part of `Ranks` that comes after the outside evidence."""

    def __init__(self, job: Job, journals: Journals) -> None:
        self._journals = journals

    def oldest_wait(self) -> float:
        return 0.0

    def add_to(self, graph: Graph) -> None:
        if ranks := _by_journals[self._journals]():
            ranks.complete(graph)


def _nodes_of(journal: Journal) -> list[Node]:
    try:
        return [Node(data, journal.pid) for data in journal.reader.snapshot()["nodes"]]
    except (OSError, ValueError):
        return []  # the journals' own source says so


def _link_batches(graph: Graph) -> None:
    """A thread that waits for a PyTorch DataLoader waits for the worker that owes the next batch."""
    for batch in [node for node in graph.nodes.values() if node.kind == "torch-batch"]:
        words = batch.data.get("detail", "").split()
        if len(words) == 2 and all(word.isdecimal() for word in words):
            worker = thread_node(graph, int(words[1]), int(words[1]))
            worker.facts["label"] = f"DataLoader worker {words[0]}"
            batch.data.update({"targets": [worker.id], "activity": 0})


def _name_loader_workers(graph: Graph, members: list[Member]) -> None:
    ranks = {member.pid: member.rank for member in members if member.pid and member.size > 1}
    for batch in graph.nodes.values():
        if batch.kind == "torch-batch" and batch.pid in ranks:
            for worker in graph.blockers(batch):
                worker.facts["label"] += f" of rank {ranks[batch.pid]}"
