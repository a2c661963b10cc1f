"""Gathers one job's facts from every source. The thresholds here only pace the gathering."""

from __future__ import annotations

import contextlib
import math
import os
import time
from dataclasses import replace
from pathlib import Path

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._base.launchers import first_host
from hangsafe._diagnosis.facts import Look, ProcessSample, Recording, Rhythm, Seen, ThreadId, Wanted
from hangsafe._diagnosis.graph import Node
from hangsafe._diagnosis.ranks.records import Member, members_of
from hangsafe._diagnosis.report import Stack

from . import stacks
from .jobs import Job
from .journals import Journal, Journals
from .outside.ends import Ends
from .outside.processes import Observed
from .outside.sockets import unheard_among
from .outside.spins import Spins
from .outside.tree import Tree
from .procfs import Process
from .ranks.hosts import Hosts
from .recorded import Dead, recording_of

_SHORTEST_INTERVAL_S = 0.15
_SAMPLES_A_STALL = 15
_ENDS_S = 0.25  # in one sample; the rest are found in the next
_MOST_STACKS = 8
_OLD_COLLECTIVE_S = 0.2
_PLACES_S = 5.0  # a rank seldom leaves one world for another
_PROBE_S = 0.1


class Collector:
    def __init__(self, job: Job) -> None:
        self.journals = Journals(trusted=not job.discovered)
        self.tree = Tree(job.stall_after, job.may_inspect)
        self.hosts = Hosts(job.name, first_host(job.variables), self._stacks_of)
        self._job = job
        self._dead, self._spins = Dead(), Spins()
        self._interval = max(job.stall_after / _SAMPLES_A_STALL, _SHORTEST_INTERVAL_S)
        self._clock = self._looked_at = self._sampled_at = self._cost = 0.0
        self._samples: tuple[ProcessSample, ...] = ()
        self._is_whole = False
        self._wanted = Wanted()  # by the last sample
        self._asked_at: dict[int, float] = {}
        self._probed_at: dict[ThreadId, float] = {}
        self._places: dict[Path, list[Member]] = {}
        self._placed_at = self._replaced_at = self._linked_at = 0.0

    def refresh(self) -> None:
        """Cheap, and due on every round."""
        self.journals.refresh(self._job.journal_paths())
        if self._dead.remember(self.journals) and not any(
            self._members_in(each) for each in self.journals if each.alive
        ):
            self.offer([], final=True)  # the job is about to leave this watcher's scope
        if not self._job.owned:
            self.hosts.close()
        elif time.monotonic() - self._linked_at >= 0.5:
            self._linked_at = time.monotonic()
            worlds = (Node(node.data, 0) for seen in self._dead.ranks for node in seen.nodes if node.kind == "world")
            self.hosts.follow(self.ranks(), (each for world in worlds for each in members_of([world], 0)))

    def oldest_wait(self) -> float:
        """Seconds. Infinite while other hosts are part of a wait, since their answers take time too."""
        collectives = (each.status["oldest_waits"].get("collective", 0) for each in self.journals)
        if self.is_asked() or (self.hosts.is_linked and any(seconds > _OLD_COLLECTIVE_S for seconds in collectives)):
            return math.inf
        return max((journal.oldest_wait for journal in self.journals), default=0.0)

    @property
    def records_cuda(self) -> bool:
        return any(each.records_cuda for each in self._samples)

    def is_asked(self) -> bool:
        """Whether another host wants to know of this job's ranks."""
        asked = self.hosts.asked_for()
        return bool(asked) and any(each.world in asked for ranks in self.places().values() for each in ranks)

    def is_due(self) -> bool:
        return time.monotonic() - self._sampled_at >= max(self._interval, 4 * self._cost)

    def look(self, wanted: Wanted, whole: bool) -> Look:
        now = time.monotonic()
        self._clock += min(now - self._looked_at, _native.thresholds.LONGEST_GAP_S) if self._looked_at else 0.0
        self._looked_at = now
        is_news = wanted.soon or not wanted.ends.items() <= self._wanted.ends.items()
        is_pressed = is_news and now - self._sampled_at >= max(_SHORTEST_INTERVAL_S, self._cost)
        if self.is_due() or is_pressed or whole != self._is_whole:
            began = time.thread_time()
            self._samples = self._sample(wanted, now) if whole else self._sample_leads(wanted, now)
            self._sampled_at, self._is_whole, self._wanted = now, whole, wanted
            self._cost = time.thread_time() - began
        steps = sum(each.status["steps"] + each.status["finished_ops"] for each in self.journals)
        look = Look(time.monotonic_ns(), self._clock, self._sampled_at, self._roots(), self._samples, steps, whole)
        look = replace(
            look, rhythms=tuple(_rhythm_of(each) for each in self.journals if each.alive and each.status["steps"])
        )
        if not whole:
            return look
        recordings = self._recordings(wanted, now)
        self._probe(wanted, recordings, now)
        hosts = self.hosts
        abroad = {world: hosts.abroad(world, waiting) for world, waiting in wanted.worlds.items() if hosts.is_linked}
        deaths, ranks = tuple(self._dead.children), tuple(self._dead.ranks)
        return replace(
            look, now_ns=time.monotonic_ns(), recordings=recordings, deaths=deaths, ended_ranks=ranks, abroad=abroad
        )

    def offer(self, living: list[Seen], final: bool = False) -> None:
        """Gives the other hosts this one's ranks, if they ask."""
        self.hosts.offer([*living, *self._dead.ranks], self._job.owned, final)

    def places(self) -> dict[Path, list[Member]]:
        """Which ranks each journal is, for when no graph is built."""
        if (now := time.monotonic()) - self._placed_at >= 0.5:
            place_of = self._place_of
            if now - self._replaced_at >= _PLACES_S:
                self._replaced_at, place_of = now, self._members_in
            self._places = {each.path: place_of(each) for each in self.journals if each.alive}
            self._placed_at = now
        return self._places

    def ranks(self) -> list[Member]:
        """Those that run here. A job is searched for them once it has waited in a collective, or if it uses CUDA."""
        if self.records_cuda or any(_has_met_others(each) for each in self.journals):
            self.places()
        living = {each.path for each in self.journals if each.alive}
        members = (each for path, members in self._places.items() if path in living for each in members)
        return [each for each in members if each.running and each.is_own_rank]

    def _place_of(self, journal: Journal) -> list[Member]:
        known = self._places.get(journal.path)
        if known and known[-1].state != "joining":
            return known
        is_plain_worker = known == [] and journal.status["role"] == "worker" and not _has_met_others(journal)
        return [] if is_plain_worker else self._members_in(journal)

    def _stacks_of(self, world: str, rank: int) -> list[Stack]:
        """For another host. It runs on a server's thread, so it reads the journal by a handle of its own."""
        for path, members in self._places.items():
            if any((each.world, each.rank) == (world, rank) for each in members):
                with contextlib.suppress(OSError, ValueError):
                    with contextlib.closing(Journal(path, trusted=not self._job.discovered)) as journal:
                        if (process := journal.process) and self._job.may_inspect(process):
                            return stacks.python_stacks(process) or journal.stacks()
        return []

    def _members_in(self, journal: Journal) -> list[Member]:
        try:
            return members_of(
                [Node(each, journal.pid) for each in journal.reader.snapshot()["nodes"]], journal.status["pid"]
            )
        except (OSError, ValueError):
            return []

    def _roots(self) -> tuple[int, ...]:
        """The tasks of one launch are trees of their own. An orphan of the job's is not one."""
        pids = {each.pid for each in self._samples}
        tasks = [each.pid for each in self._samples if each.rank and each.parent not in pids and self._job.ranks]
        return tuple(dict.fromkeys([self._job.process.pid, *tasks]))

    def _sample_leads(self, wanted: Wanted, now: float) -> tuple[ProcessSample, ...]:
        leads = self.tree.read_leads(wanted.leads, now) or self.tree.read_leads([self._job.process.pid], now)
        self._spins.check([(lead, lead.thread(lead.pid)) for lead in leads], now)
        return tuple(lead.sample(only_main=True) for lead in leads)

    def _sample(self, wanted: Wanted, now: float) -> tuple[ProcessSample, ...]:
        tree = self.tree
        recorded: list[Process] = [found for each in self.journals if each.alive and (found := each.process)]
        tree.read(dict.fromkeys([*self._job.processes(), *recorded]), wanted.helpers, now)
        spinning = [(each, thread) for each in tree.members.values() for thread in each.threads.values()]
        self._spins.check([pair for pair in spinning if (pair[0].pid, pair[1].tid) not in wanted.recorded], now)
        strangers = self._find_ends(wanted, now)
        for pid in wanted.stacks[:_MOST_STACKS]:
            if process := tree.members.get(pid) or strangers.get(pid):
                threads = [thread for thread in process.threads.values() if (pid, thread.tid) in wanted.ends]
                process.stack(max(threads, key=lambda each: each.ran_at, default=process.thread(pid)), now)
        tree.forget_all_but(strangers)
        others = (replace(each.sample(), role="stranger") for each in strangers.values())
        return *(each.sample() for each in tree.members.values()), *others

    def _find_ends(self, wanted: Wanted, now: float) -> dict[int, Observed]:
        """Also those of the threads that they lead to. Returns the processes outside the job that are among these."""
        tree, strangers, queue = self.tree, dict[int, Observed](), dict(wanted.ends)
        todo, stop_at = list(queue), time.thread_time() + _ENDS_S
        for pid, tid in todo:
            if pid not in tree.members and pid not in strangers and (stranger := tree.find(pid)):
                strangers[pid] = stranger
                stranger.read(now, tree.files)
            process = tree.members.get(pid) or strangers.get(pid)
            if not process or not (thread := process.threads.get(tid)) or thread.call.kind == "running":
                continue
            looks_for = queue[pid, tid]
            call, found_at, ends = process.ends.get(tid, (None, 0.0, ()))
            is_stale = call != thread.call or now - found_at > self._job.stall_after / 3
            if (is_stale or looks_for != self._wanted.ends.get((pid, tid), "")) and time.thread_time() < stop_at:
                ends = tuple(Ends(tree, process, thread, now).find(looks_for))
                process.ends[tid] = thread.call, now, ends
            for party in (each for end in ends for each in [*end.parties, *[(end.peer, end.peer)] * bool(end.peer)]):
                if party not in queue and party not in wanted.recorded:
                    queue[party] = ""
                    todo.append(party)
        return strangers

    def _recordings(self, wanted: Wanted, now: float) -> tuple[Recording, ...]:
        lasts, recordings = max(self._job.stall_after / 2, 3.0), []
        self._asked_at = {pid: at for pid, at in self._asked_at.items() if now - at < lasts / 3}
        asked = set(wanted.asked) - self._asked_at.keys()
        for journal in (each for each in self.journals if each.alive):
            try:
                recordings.append(recording := recording_of(journal))
                if recording.addresses:
                    unheard = unheard_among(recording.addresses, self.tree.files.sockets(journal.pid).values())
                    recordings[-1] = replace(recording, addresses=unheard)
            except (OSError, ValueError) as error:
                self.journals.drop(journal.path, error)
            if journal.pid in asked:
                self._asked_at[journal.pid] = now
                with contextlib.suppress(OSError, ValueError):
                    journal.reader.ask(lasts)
        return tuple(recordings)

    def _probe(self, wanted: Wanted, recordings: tuple[Recording, ...], now: float) -> None:
        """A loop that yields traces itself when it is asked. One that only spins needs a signal."""
        handles = {each.pid for each in recordings if each.can_be_probed}
        journals = {each.pid: each for each in self.journals if each.alive}
        self._probed_at = {id: at for id, at in self._probed_at.items() if now - at < self._interval}
        for pid, tid in wanted.probed[:_MOST_STACKS]:
            process = self.tree.members.get(pid)
            if (pid, tid) in self._probed_at or not process or pid not in journals or tid not in process.threads:
                continue
            self._probed_at[pid, tid] = now
            # Native code may take an interrupted call badly, so the signal is only for a thread that runs Python.
            stack = process.stack(process.threads[tid], now) if tid == pid and pid in handles else None
            with contextlib.suppress(OSError, ValueError):
                if pid not in self._asked_at:
                    journals[pid].reader.ask(_PROBE_S)
                if stack and stack.holds_gil and process.threads[tid].call.kind == "running" and process.process.now():
                    os.kill(pid, marks.PROBE_SIGNAL)


def _rhythm_of(journal: Journal) -> Rhythm:
    status = journal.status
    steps = status["steps"] if status["last_step_ns"] else 0  # an earlier release's journal has no times
    return Rhythm(journal.pid, steps, status["last_step_ns"] / 1e9, status["longest_step_gap_ns"] / 1e9)


def _has_met_others(journal: Journal) -> bool:
    return "collective" in journal.status["wait_durations"] or "collective" in journal.status["oldest_waits"]
