"""Follows one job's incidents, from the first report to the line that says they have cleared."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from hangsafe._diagnosis.facts import Look, Wanted
from hangsafe._diagnosis.hang import Hang, frozen_hangs
from hangsafe._diagnosis.published import About, Incident
from hangsafe._diagnosis.ranks.records import Member
from hangsafe._diagnosis.ranks.story import story_of
from hangsafe._diagnosis.vocabulary import duration

from ..console import say
from ..evidence.collector import Collector
from ..evidence.jobs import Job
from ..evidence.journals import Journal, unlink
from ..evidence.procfs import Process, is_exiting
from .job_incidents import JobIncidents, Open
from .policy import Judgement, Policy
from .publishing import Publisher
from .ranks import Ranks
from .saved import Series

if TYPE_CHECKING:
    from hangsafe._native import Finding, Status

_REMEMBERED_FAULTS = 16
_OTHER_HOSTS_TURN_S = 3.0  # to see a hang that is theirs to report, before a kill or raise here removes the evidence
_HUBS_TURN_S = 5.0  # for the watcher of rank 0 to find a hang that this host can see part of by itself


@dataclass(frozen=True)
class ProcessStatus:
    label: str  # its pid
    state: str  # running, stopped, exited or killed
    path: Path
    status: Status
    rank: int | None = None


@dataclass(frozen=True)
class JobStatus:
    """One job after one look. It never changes, so other threads may read it."""

    about: About  # its pid is as this watcher knows it, or 0
    uid: int
    processes: list[ProcessStatus]
    incidents: list[Incident]
    has_root: bool  # `pid` lives, whether it has a journal or not
    stall_after: float
    collective_waits: dict[int, float] = field(default_factory=dict)  # seconds, by rank
    at: float = field(default_factory=time.time)

    @property
    def id(self) -> str:
        return self.about.id

    @property
    def name(self) -> str:
        return self.about.name

    @property
    def pid(self) -> int:
        return self.about.pid

    @property
    def open(self) -> set[tuple[str, str]]:
        """The verdict and the cause of each open incident."""
        return {(each.verdict, each.cause) for each in self.incidents if each.state == "open"}

    @property
    def state(self) -> str:
        states = {verdict for verdict, _ in self.open} | {process.state for process in self.processes}
        ages = [
            age for each in self.processes if each.state == "running" for age in each.status["oldest_waits"].values()
        ]
        if max(ages, default=0.0) > self.stall_after:
            states.add("waiting")  # with no verdict: the wait is expected, or has not been watched for long enough
        for state in "deadlock", "stalled", "stopped", "slow", "waiting", "running":
            if state in states:
                return state
        if self.has_root:
            return "running"
        killed = any(each.state == "killed" and each.status["role"] == "main" for each in self.processes)
        return "killed" if killed else "exited"


class Responder(Protocol):
    """What is to be done about incidents. Any of it may take seconds."""

    def report(self, hang: Hang, incident: Incident, over: bool, is_ours: bool, looks: list[Look]) -> None: ...
    def lacks_report_of(self, incident: Incident) -> bool: ...
    def relay(self, incident: Incident, host: str, concerns_this_host: bool) -> None: ...
    def report_death(self, journal: Journal, is_news: bool) -> None: ...
    def raise_in(self, hang: Hang, serial: int | None) -> None: ...
    def tell_ranks(self, incident: Incident, members: list[Member]) -> None: ...
    def finish(self) -> int: ...


class JobWatch:
    """`look` is quick. It leaves whatever is slow for `respond`, and the two must not run at once."""

    def __init__(self, job: Job, collector: Collector, responder: Responder) -> None:
        self.job, self.journals = job, collector.journals
        self.errors = 0
        self.doomed: set[int] = set()  # the pids in a hang for which the job should now be ended
        self.urgent = False  # a proof is under way, here or with another host, and needs the next look soon
        self.actions: list[Callable[[], None]] = []
        self._collector, self._responder = collector, responder
        self._policy, self._series = Policy(job.stall_after, job.settings.kill_after), Series()
        self._wanted, self._is_quiet, self._whole_at = Wanted(), False, time.monotonic()
        self._incidents = JobIncidents()
        self._publisher = Publisher(job, self._incidents)
        self._put_off: dict[int, float] = {}  # since when each finding has been left to another host's watcher
        self._faults: deque[str] = deque(maxlen=_REMEMBERED_FAULTS)
        # The journals of processes whose end has been reported, or was this watcher's doing.
        self._killed: set[Path] = set()

    def look(self) -> None:
        self.doomed = set()
        self._guarded(self._look)
        if self.doomed:
            self._killed = {journal.path for journal in self.journals}
        if not self.actions:
            self._guarded(self._publisher.publish)

    def respond(self) -> None:
        actions, self.actions = self.actions, []
        for action in actions:
            self._guarded(action)
        if actions:  # after the reports, so that a link to one is good as soon as its incident shows
            self._guarded(self._publisher.publish)
        self.errors += self._responder.finish()

    def close(self) -> None:
        """Once the job has gone."""
        self._collector.hosts.close()
        self._publisher.withdraw()

    def status(self) -> JobStatus:
        shown = self._publisher.shown()
        ranks = {each.pid: each.rank for each in self._collector.ranks() if each.size > 1}
        processes = [
            ProcessStatus(each.label, each.state, each.path, each.status, ranks.get(each.pid) if each.pid else None)
            for each in self.journals
        ]
        waited = [each for each in self.journals if each.alive and "collective" in each.status["wait_durations"]]
        seconds = {
            members[-1].rank: each.status["wait_durations"]["collective"]["seconds"]
            for each in waited
            if (members := self._collector.places().get(each.path))
        }
        return JobStatus(
            about=shown.job,
            uid=self.job.uid,
            processes=processes,
            incidents=[replace(each) for each in shown.incidents],
            has_root=shown.has_root,
            stall_after=shown.stall_after,
            collective_waits=seconds,
        )

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:  # a fault in the watcher must not take the job's supervisor down with it
            self.errors += 1
            if repr(error) not in self._faults:
                self._faults.append(repr(error))
                say(f"internal error while watching {self.job.name}, which runs on: {error!r}")

    def _look(self) -> None:
        self._collector.refresh()
        dead = [each for each in self.journals if each.state == "killed" and each.status["role"] == "main"]
        if self._publisher.has_other_watcher():
            self._killed, self.urgent = {each.path for each in dead}, False
            if self._collector.is_asked():  # that watcher may be one that the other hosts cannot reach
                self._judge(has_proof=False, only_offers=True)
        else:
            self._listen_to_hubs()
            has_proof = any([self._read_frozen(journal) for journal in self.journals])  # noqa: C419  # reads them all
            for journal in (each for each in dead if self.job.owned and each.path not in self._killed):
                self._killed = {journal.path, *(each.path for each in self.journals if each.path in self._killed)}
                is_news = self._incidents.note_trouble(is_death=True)
                self.actions.append(partial(self._responder.report_death, journal, is_news))
            self._incidents.note_trouble()
            oldest = max((journal.oldest_wait for journal in self.journals), default=0.0)
            self._incidents.check_inherited(oldest, lambda: "cleared" if self._goes_on() and not dead else "ended")
            self._judge(has_proof)
        if not self.actions:  # which may need them
            self.journals.retire_spent(remove=self.job.owned)

    def _read_frozen(self, journal: Journal) -> bool:
        """Reports what the job's own watchdog has raised. Returns whether it found a deadlock that still stands."""
        stands = False
        for path, snapshot in journal.frozen_incidents():
            raised = bool(snapshot and snapshot["incident"] and snapshot["incident"]["victim"])
            for hang in frozen_hangs(snapshot) if snapshot else ():
                # One of the standard library's waits needs the policy, which knows what else could end it.
                is_sure = hang.verdict != "deadlock" or any(
                    each.wait and each.wait["raisable"] for each in hang.waiters
                )
                if is_sure and (raised or not journal.alive):
                    incident, is_new = self._incidents.of(hang)
                    if is_new:
                        self.actions.append(partial(self._responder.report, hang, incident, True, True, []))
                stands |= not raised
                if self.job.settings.on_hang == "kill" and hang.verdict == "stalled" and self.job.owned:
                    if hang.seconds >= self.job.settings.kill_after:
                        self._doom(hang)
            if self.job.owned:
                self.actions.append(partial(unlink, path))
        return stands

    def _judge(self, has_proof: bool, only_offers: bool = False) -> None:
        collector, oldest, now = self._collector, self._collector.oldest_wait(), time.monotonic()
        if self.job.discovered and {journal.state for journal in self.journals if journal.alive} == {"stopped"}:
            return  # by Ctrl-Z, a scheduler or a debugger; `hangsafe run` would have been suspended with it
        has_work = self._incidents.open or self._incidents.inherited or collector.hosts.has_orders
        is_pressing = has_proof or self.urgent or bool(has_work) or oldest >= self._worth_a_graph()
        if not is_pressing and (self.job.discovered or not collector.is_due()):
            return
        # A launcher may start another program at any time, and a lead that polls a GPU without pause looks busy.
        may_hide = self._wanted.leads != [self.job.process.pid] or collector.records_cuda
        whole = is_pressing or self._is_quiet or (may_hide and now - self._whole_at > self.job.stall_after / 2)
        look = collector.look(self._wanted, whole)
        self._series.add(look)
        judgement = self._policy.judge(look)
        self._wanted, self._is_quiet = judgement.wanted, judgement.is_quiet
        self.urgent = oldest == math.inf or judgement.is_urgent
        if judgement.ranks:
            self._whole_at = now
            collector.offer(judgement.ranks.local() if judgement.ranks.members else [])
            if not only_offers:
                self._follow_incidents(judgement, judgement.ranks)
                self._act(judgement, judgement.ranks)

    def _worth_a_graph(self) -> float:
        """How old a wait must be, in seconds."""
        if self.job.discovered and not self.job.ranks:
            journals = list(self.journals)
            # A lone process's watchdog thread proves its deadlocks, and vouches for the first half of a stall.
            if len(journals) == 1 and journals[0].status["heartbeat_ns"]:
                return self.job.stall_after * 0.4
        # Early enough for the judge to have seen most of a wait by the time that it is overdue.
        return min(self.job.stall_after / 4, 0.5)

    def _follow_incidents(self, judgement: Judgement, ranks: Ranks) -> None:
        findings, incidents = {finding["key"]: finding for finding in judgement.findings}, self._incidents
        earlier = dict(incidents.open)
        self._put_off = {key: since for key, since in self._put_off.items() if key in findings}
        for key, finding in findings.items():
            if key not in earlier:
                self._begin(finding, judgement, ranks)
        still_hung = {waiter for each in findings.values() if each["verdict"] != "slow" for waiter in each["waiters"]}
        for key in earlier.keys() - findings.keys():
            if still_hung.isdisjoint(earlier[key].waiters):
                if incidents.close(key, "ended" if self._was_ended(earlier[key]) else "cleared"):
                    self._say_cleared(earlier[key])
            else:
                incidents.close(key, "superseded")
        for hub in self._collector.hosts.hubs:
            hub.incidents = incidents.of_world(hub.world)

    def _begin(self, finding: Finding, judgement: Judgement, ranks: Ranks) -> None:
        hang = Hang.found(finding, judgement.graph)
        if self._is_put_off(finding["key"], hang, ranks):
            return
        inherited = [each.id for each in self._incidents.inherited]
        incident, is_new = self._incidents.begin(finding["key"], hang, finding["waiters"])
        if is_new or (incident.id in inherited and self._responder.lacks_report_of(incident)):
            looks = self._series.looks()
            self.actions.append(partial(self._responder.report, hang, incident, False, ranks.is_ours(hang), looks))
        if self.job.owned and self.job.settings.on_hang == "raise":
            self.actions.append(partial(self._responder.raise_in, hang, finding["victim"]))

    def _is_put_off(self, key: int, hang: Hang, ranks: Ranks) -> bool:
        """Whether it may be part of an incident that another watcher has reported, or is about to."""
        if hang.verdict == "slow" and any(each.verdict != "slow" for each in self._incidents.inherited):
            return True
        if hang.verdict == "slow" and any(node.pid and is_exiting(node.pid) for node in hang.waiters):
            return True  # its journal outlasts its threads by a moment
        if answers := [each.news for each in self._collector.hosts.spokes if each.news]:
            told = {each.verdict for news in answers for each in news.incidents if each.state == "open"}
            if told - {"slow"} or hang.verdict in told:
                self._put_off.pop(key, None)
                return True
            now = time.monotonic()
            return now - self._put_off.setdefault(key, now) < _HUBS_TURN_S + max(news.slack for news in answers)
        return story_of(hang) is None and not ranks.is_ours(hang)

    def _listen_to_hubs(self) -> None:
        told = self._collector.hosts.told()
        for incident in self._incidents.hear([each for _, each in told]):
            host = next(host for host, each in told if each.id == incident.id)
            is_here = any(each.rank in incident.ranks for each in self._collector.ranks())
            self.actions.append(partial(self._responder.relay, incident, host, is_here))

    def _act(self, judgement: Judgement, ranks: Ranks) -> None:
        """Kills and raises, on every look, because a journal's mailbox holds one request."""
        on_hang, hosts = self.job.settings.on_hang, self._collector.hosts
        for world, order in hosts.take_orders():
            self._listen_to_hubs()  # for the order's own incident
            members = [each for each in ranks.members if each.world == world and each.pid]
            if order.action == on_hang == "kill":
                self.doomed |= {each.pid for each in members if each.running}
            elif order.action == on_hang:
                self.actions.append(partial(self._responder.tell_ranks, order.incident, members))
        for finding in judgement.findings if self.job.owned else ():
            kills = on_hang == "kill" and finding is judgement.fatal
            found = self._incidents.open.get(finding["key"])
            if not (found and (kills or (on_hang == "raise" and finding["verdict"] == "deadlock" and found.worlds))):
                continue
            hang = Hang.found(finding, judgement.graph)
            if not ranks.is_ours(hang) and time.monotonic() - found.found < _OTHER_HOSTS_TURN_S:
                continue
            for hub in hosts.hubs:
                if kills or hub.world in found.worlds:
                    self.actions.append(partial(hub.order, found.incident, on_hang))
            if kills:
                self._doom(hang)
            else:
                members = [each for each in ranks.members if each.world in found.worlds]
                self.actions.append(partial(self._responder.tell_ranks, found.incident, members))

    def _doom(self, hang: Hang) -> None:
        self.doomed |= {node.pid for node in hang.reached}

    def _was_ended(self, found: Open) -> bool:
        killed = {journal.pid for journal in self.journals if journal.state == "killed"}
        first = [Process.find(pid) for pid in found.pids[:1]]
        return not killed.isdisjoint(found.pids) or not all(each and each.now() for each in first)

    def _goes_on(self) -> bool:
        journals = list(self.journals)
        return any(journal.alive for journal in journals) if journals else bool(self.job.process.now())

    def _say_cleared(self, found: Open) -> None:
        verdict = found.incident.verdict
        if verdict != "slow" and self.job.owned and self._goes_on():
            noun = "stall" if verdict == "stalled" else verdict
            say(f"the {noun} in {self.job.name} cleared after {duration(time.monotonic() - found.began)}")
