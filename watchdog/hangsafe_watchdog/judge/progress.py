"""Who in a job is getting anywhere. This is the watcher's one definition of progress, and it goes by behaviour alone.

A thread *works* when it computes or moves bytes in earnest. It *moves* when it shows any sign of getting somewhere,
such as a wait that ends well, or a turn of its loop that changes something. It is *pending* while it is in a pause that
will soon end, and is not known to find everything the same each time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hangsafe._base import marks
from hangsafe._diagnosis.facts import (
    Call,
    Span,
    ThreadId,
    ThreadSample,
    Turn,
)
from hangsafe._diagnosis.graph import Node
from hangsafe._native import thresholds as limits

if TYPE_CHECKING:
    from .processes import Process

# Ours read /proc and look at streams, and those of NCCL spin for as long as a collective waits.
_WORK_WHEN_STUCK = ("hangsafe-watch", "hangsafe-cuda", "hangsafe-probe", "NCCL ")


@dataclass(frozen=True)
class Pause:
    """As the agent recorded it."""

    began: float
    until: float | None
    again: bool
    in_wait: bool


class Thread:
    def __init__(self, process: Process, sample: ThreadSample, now: float) -> None:
        self.process, self.sample, self.tid = process, sample, sample.tid
        self.node: Node | None = None  # the journal's, in this look
        self.turn: Turn | None = None
        self.pause: Pause | None = None
        self.work: Span | None = None  # that it is running, or by which it blocks its event loop
        self.serves = ""  # with no work, the role of the span in which it waits for some
        self.has_pulse = False  # it runs an event loop that is turning, and whose timers are on record
        self.main_task = 0  # the id of the task that such a loop runs, if no recorded wait can say so
        self.busy_since = now  # it has done nothing but compute, and counted no step
        self.call = sample.call  # stays while it is caught between two tries
        self.tries = int(sample.call.timed)  # different timed calls since it last did anything
        self.quiet_since = self._sampled_at = self._try_began = self._try_began_after = now
        self.moved_at = self.worked_at = 0.0
        self.resumed_at = 0.0  # when it last went on from a sleep, or from a call that is not recorded
        self.has_rested = False  # it has not run between two samples
        self.is_python = False
        self._is_busy = False
        self._stopped_at = -math.inf if sample.call.kind == "stopped" else math.inf
        self._is_outside = False  # the journal has shown it in no wait or pause since it last moved
        self._progress: int | None = None
        self._cpu = sample.cpu
        self._runnable = self._turn_moves = 0
        self._paused_at = self._odd_wake_at = self._first_answer_at = self._last_answer_at = -math.inf

    @property
    def id(self) -> ThreadId:
        return self.process.pid, self.tid

    @property
    def state(self) -> str:
        state = self.node.data.get("state", "") if self.node and not self.work else ""
        return "housekeeper" if self.serves or (state and state == self.process.job.time_limit) else state

    @property
    def is_service(self) -> bool:
        """Whether what it does is a framework's housekeeping, which is neither progress nor a stall."""
        return self.process.is_helper or (self.state == "housekeeper" and self.process.has_service)

    @property
    def only_calls_back(self) -> bool:
        """Whether it is a framework's native thread, which is in the journal because it has run a callback."""
        return self.state == "unnamed" and bool(self.process.job.pools)

    @property
    def spins_on_gpu(self) -> bool:
        return any(each.spins and self.node and each.poller == self.node.id for each in self.process.streams)

    @property
    def repeats(self) -> bool:
        return self.pause.again if self.pause else self.call.timed and self.tries > 1

    @property
    def is_still(self) -> bool:
        """Whether it is in a loop whose turns find the same state."""
        return self.spins or bool(self.pause and self.repeats and self._turn_is_still)

    @property
    def spins(self) -> bool:
        """The same, for a loop that takes all the CPU that it can get."""
        turn, job = self.turn, self.process.job
        is_fresh = turn is not None and turn.cpu <= limits.SPIN_TURN_S and job.now - turn.at < job.stall_after / 2
        return is_fresh and self._is_busy and self._turn_is_still

    @property
    def _turn_is_still(self) -> bool:
        """Waiting for the clock is like a timeout: it excuses a wait unless whoever should end that has died."""
        states = (marks.SAME, marks.PERIODIC) if self.process.has_lost_child else (marks.SAME,)
        return self.turn is not None and self.turn.state in states and self.turn.at >= self.quiet_since

    @property
    def deadline(self) -> float | None:
        """The latest that its present pause or call can end."""
        if self.pause and (self.pause.until or self.pause.in_wait):
            return self.pause.until
        if self.node and (wait := self.node.wait):
            return wait["deadline_ns"] and wait["deadline_ns"] / 1e9
        return self.call.deadline if self.call.timeout is None else self._try_began + self.call.timeout

    def ends_soon(self, now: float) -> bool:
        wait = self.node and self.node.wait
        began = self.pause.began if self.pause else wait["since_ns"] / 1e9 if wait else self._try_began
        seen_at = now if wait or (self.node and self.pause) else self._sampled_at  # it may have gone on since
        return self.deadline is not None and self.process.job.is_near(began, self.deadline, seen_at)

    def is_pending(self, now: float) -> bool:
        is_out = self.is_service or self.state in ("housekeeper", "worker")
        if is_out or self.is_still or self.sample.name.startswith(_WORK_WHEN_STUCK):
            return False
        if self.pause:
            return self.ends_soon(now) or self.state == "timer"
        if self.node and self.node.wait:
            return self.node.wait["kind"] == "result" and self.ends_soon(now)
        if self.is_python:
            return self.call.kind == "unknown" or (self.ends_soon(now) and not self.has_pulse)
        patience = limits.NATIVE_PATIENCE_STALLS * self.process.job.stall_after
        naps = self.call.kind == "sleep" and (self.deadline or math.inf) <= self._try_began + patience
        return not self.repeats and self.ends_soon(now) and (naps or self.tid == self.process.pid)

    def is_timer(self, since: float, now: float) -> bool:
        """Whether it will soon act once, and was set to before a wait that began at `since`."""
        pause = self.pause
        is_set = pause is not None and not pause.again and pause.began < since + limits.WAKING_S
        return is_set and self.tid != self.process.pid and self.state != "housekeeper" and self.ends_soon(now)

    def move(self, now: float, works: bool = False) -> None:
        self.quiet_since = self.moved_at = now
        self.busy_since = self.busy_since if works else now
        self.worked_at = now if works else self.worked_at
        self.tries, self._is_outside = int(self.call.timed), False

    def read_journal(self, node: Node, turn: Turn | None, now: float) -> None:
        wait, recorded = node.wait, node.data.get("pause")
        if self._progress is None and wait:
            self.quiet_since = min(self.quiet_since, wait["since_ns"] / 1e9)
        if has_moved := self._progress not in (None, node.data.get("progress", 0)):
            self.move(now)
        is_periodic = turn and turn != self.turn and turn.state == marks.PERIODIC and not self.process.has_lost_child
        if turn and (turn.moves != self._turn_moves or is_periodic):
            self._turn_moves, self.moved_at = turn.moves, now
        self.node, self.turn, self.is_python, self._progress = node, turn, True, node.data.get("progress", 0)

        before, until_ns = self.pause, wait["deadline_ns"] if wait else recorded and recorded["until_ns"]
        if recorded or (wait and wait["kind"] == "task"):
            again = recorded["again"] if recorded else True
            began_ns = wait["since_ns"] if wait else node.data["since_ns"]
            # The tries of a wait share its start, so the best that is known of a later one is when it was first seen.
            is_known = before and until_ns and before.until == until_ns / 1e9
            began = before.began if before and is_known else now if wait and again else began_ns / 1e9
            self.pause, self._paused_at = Pause(began, until_ns / 1e9 if until_ns else None, again, bool(wait)), now
        elif wait or has_moved or now - self._paused_at > limits.RETRY_GRACE_S or not self.is_still:
            self.pause = None
        if self._has_resumed(before) and not self.spins:
            self.moved_at = self.resumed_at = now  # the time until now was excused, and must not count against it
            self.quiet_since = self.quiet_since if before and before.again and self.pause is None else now
        self._is_outside = not (wait or self.pause)

    def _has_resumed(self, before: Pause | None) -> bool:
        """Whether it has left a pause or an unrecorded call for something other than the next turn of a loop."""
        if before is None:
            return self._is_outside and (self.tries <= 1 if self.pause else bool(self.node and self.node.wait))
        return self.pause != before and not (before.again and self.pause and self.pause.again)

    def read_spans(self, spans: list[Span], pulse_due: float | None, now: float) -> None:
        """The latest counts: a cell may start a server, and that takes a request."""
        is_loop_blocked = pulse_due is not None and pulse_due + limits.WAKING_S < now
        self.has_pulse = pulse_due is not None and not is_loop_blocked and self.call.kind == "poll"
        self.main_task = next((each.task for each in spans if each.role == marks.LOOP and self.has_pulse), 0)
        own = [
            each
            for each in spans
            if each.role not in (marks.HOLD, marks.LOOP)
            and (not each.is_task or is_loop_blocked or each.role not in marks.WORK)
        ]
        latest, before = max(own, key=lambda each: each.since, default=None), self.work
        awaits_client = latest and any(fd == latest.client for fd, _ in self.call.descriptors)
        is_running = latest and (latest.role in marks.WORK or (latest.is_task and is_loop_blocked))
        self.work = latest if is_running and not awaits_client else None
        self.serves = marks.SERVER if awaits_client else latest.role if latest and not is_running else ""
        if self.work and not (before and before.since == self.work.since):
            self.quiet_since = self.moved_at = max(self.quiet_since, self.work.since)

    def read_sample(self, sample: ThreadSample, now: float) -> None:
        before, self.sample = self.sample, sample
        since, self._sampled_at = self._sampled_at, now
        self.is_python |= sample.stack is not None
        if now <= since:
            return
        cpu, turns, seconds = self._programs_cpu(), sample.turns - before.turns, now - since
        self.has_rested = sample.cpu == before.cpu and not turns
        wait = self.node and self.node.wait
        in_one_wait = bool(wait and not self.pause and wait["since_ns"] / 1e9 <= since)  # where it may spin
        is_runnable = sample.call.kind == "running"
        self._runnable = self._runnable + 1 if is_runnable and sample.sleeps == before.sleeps else int(is_runnable)
        was_stopped = before.call.kind == "stopped"
        answered = not (self.has_rested or wait or self.pause or was_stopped) and self._was_answered(sample.call, now)
        self._note_stop(sample.call, since, now)
        self._note_call(sample.call, since, now)
        if sample.call.kind == "gpu":
            self.quiet_since, self.worked_at = min(self.quiet_since, sample.call.since), 0.0
        busy_since, self.busy_since = self.busy_since, now
        if in_one_wait or self.spins_on_gpu or sample.call.kind == "gpu" or sample.name.startswith(_WORK_WHEN_STUCK):
            return

        is_real = cpu / max(turns, 1) >= limits.REAL_TURN_S or cpu / seconds >= limits.BUSY_SHARE
        share = cpu / seconds if is_real else 0.0
        written, traffic = sample.file_bytes - before.file_bytes, sample.traffic - before.traffic
        # Libraries name their own threads, whose trickle of messages is a heartbeat and not a download. So is that of
        # any native thread in a framework's process.
        main = self.process.main
        is_own = sample.name == main.sample.name and (self.is_python or not main.is_service)
        is_idle = self.is_service or self.serves
        wanted = share and share + (sample.queued - before.queued) / seconds  # what it would use of an idle machine
        is_starved = self._runnable >= limits.STARVED_SAMPLES
        self._is_busy = is_starved or (wanted >= limits.SERVICE_SHARE if is_idle else share >= limits.WORK_SHARE)
        self.busy_since = busy_since if self._is_busy and not (is_idle or traffic) else now
        if self.spins:
            return
        if self._is_busy or (written + traffic) / seconds >= (
            limits.SERVICE_BYTES_PER_S if is_idle else limits.WORK_BYTES_PER_S
        ):
            self.move(now, works=True)
        elif is_idle:
            if traffic and self.serves == marks.SERVER:
                self.move(now, works=True)
        elif traffic or answered:
            self.move(now, works=is_own and (traffic > 0 or self._keeps_being_answered(now)))
        elif (share >= limits.OWN_SHARE or written > 0) and now - self._paused_at > seconds + limits.RETRY_GRACE_S:
            # What a loop of pauses does in between is for its traced turns to tell.
            self.moved_at, self.quiet_since = now, self.quiet_since if self.call.timed else now

    def _is_held(self, at: float) -> bool:
        """Whether it is stopped, and not just for a moment, as by a stack dump or cpulimit."""
        return at - self._stopped_at >= self.process.job.quiet_after

    def _note_stop(self, call: Call, since: float, now: float) -> None:
        """A long one is timed apart from the waits on either side of it."""
        was_held = self._is_held(since)
        self._stopped_at = min(self._stopped_at, now) if call.kind == "stopped" else math.inf
        if was_held != self._is_held(now):
            self.move(now)

    def _programs_cpu(self) -> float:
        """Since the last sample, and without what the agent has used to answer the watcher's questions."""
        before, turn = self._cpu, self.turn
        if turn and turn.agent_is_busy:
            self._runnable = 0
        else:
            self._cpu = max(before, self.sample.cpu - (turn.agents_cpu if turn else 0.0))
        return self._cpu - before

    def _keeps_being_answered(self, now: float) -> bool:
        """As by a pool's results. One wake-up may be a stack dump's."""
        if now - self._last_answer_at > self.process.job.stall_after:
            self._first_answer_at = now
        self._last_answer_at = now
        return now - self._first_answer_at > min(limits.STACK_DUMP_S, self.process.job.quiet_after)

    def _was_answered(self, call: Call, now: float) -> bool:
        """Whether a wait ended before its time. Nothing else shows a message on a Unix socket, or a lock hand-over."""
        last, stall_after = self.call, self.process.job.stall_after
        if last.kind in ("running", "unknown", "sleep", "stopped", "gpu") or call.kind == "stopped":
            return False
        read_by = self.process.job.now  # reading hundreds of threads takes a while
        if last.timeout is not None and read_by >= self._try_began_after + last.timeout:
            return False
        if last.deadline is not None and (read_by >= last.deadline or _same_deadline(call, last)):
            return False
        if not self.process.job.is_overdue or call not in (last, Call("running")):
            return True
        if call.kind == "running":
            return False  # the next sample shows whether it was only on its way back into the same call
        # Taking the report's stacks wakes every thread once, which must not clear the stall.
        if (since_last := now - self._odd_wake_at) > stall_after + limits.STACK_DUMP_S:
            self._odd_wake_at = now
            return False
        return since_last > limits.STACK_DUMP_S

    def _note_call(self, call: Call, since: float, now: float) -> None:
        last = self.call
        if call.kind == "running" and self._runnable < limits.STARVED_SAMPLES and last.kind != "gpu":
            return
        if call.kind == "stopped" and call.name == "SIGSTOP" and not self._is_held(now):
            return
        self.call = call
        # A stack dump interrupts a relative sleep, and the kernel then resumes it.
        began = self._try_began if self.has_rested else self._try_began_after
        is_same_try = _same_deadline(call, last) or (call == last and now < began + (last.timeout or 0))
        if call.timed and not is_same_try:
            self.tries, self._try_began, self._try_began_after = self.tries + 1, now, since
        is_recorded = self.pause or (self.node and self.node.wait)
        was_excused = last.kind == "gpu" or (last.timed and not is_recorded and not self.is_still)
        if was_excused and not call.timed and call.kind not in ("stopped", "gpu"):
            self.move(now)


def _same_deadline(call: Call, other: Call) -> bool:
    return call.deadline is not None and other.deadline is not None and abs(call.deadline - other.deadline) < 0.005
