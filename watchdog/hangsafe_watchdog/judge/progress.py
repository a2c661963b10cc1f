"""Who in a job is getting anywhere. This is the watcher's one definition of progress, and it goes by behaviour alone.

A thread *works* when it computes or moves bytes in earnest. It *moves* when it shows any sign of getting somewhere,
such as a wait that ends well, or a turn of its loop that changes something. It is *pending* while it is in a pause that
will soon end, and is not known to find everything the same each time.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hangsafe._base import marks
from hangsafe._diagnosis.facts import (
    BusyStream,
    Call,
    Look,
    ProcessSample,
    Recording,
    ThreadId,
    ThreadSample,
    Timer,
    Turn,
)
from hangsafe._diagnosis.graph import Graph, Node
from hangsafe._native import thresholds as limits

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
        self.call = sample.call  # stays while it is caught between two tries
        self.tries = int(sample.call.timed)  # different timed calls since it last did anything
        self.quiet_since = self._sampled_at = self._try_began = self._try_began_after = now
        self.moved_at = self.worked_at = 0.0
        self.has_rested = False  # it has not run between two samples
        self.is_python = False
        self._progress: int | None = None
        self._cpu = sample.cpu
        self._runnable = self._turn_moves = 0
        self._paused_at = self._odd_wake_at = self._first_answer_at = self._last_answer_at = -math.inf

    @property
    def id(self) -> ThreadId:
        return self.process.pid, self.tid

    @property
    def state(self) -> str:
        state = self.node.data.get("state", "") if self.node else ""
        return "housekeeper" if state and state == self.process.job.time_limit else state

    @property
    def spins_on_gpu(self) -> bool:
        return any(each.spins and self.node and each.poller == self.node.id for each in self.process.streams)

    @property
    def repeats(self) -> bool:
        return self.pause.again if self.pause else self.call.timed and self.tries > 1

    @property
    def is_still(self) -> bool:
        """Whether it is in a loop whose turns find the same state."""
        turn = self.turn
        return bool(self.pause and self.repeats and turn and turn.state == marks.SAME and turn.at >= self.quiet_since)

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
        return self.deadline is not None and self.process.job.is_near(began, self.deadline, now)

    def is_pending(self, now: float) -> bool:
        if self.is_still or self.state in ("housekeeper", "worker") or self.sample.name.startswith(_WORK_WHEN_STUCK):
            return False
        if self.pause:
            return self.ends_soon(now) or self.state == "timer"
        if self.node and self.node.wait:
            return False
        if self.is_python:
            return self.call.kind == "unknown" or self.ends_soon(now)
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
        self.worked_at = now if works else self.worked_at
        self.tries = int(self.call.timed)

    def read_journal(self, node: Node, turn: Turn | None, now: float) -> None:
        wait, recorded = node.wait, node.data.get("pause")
        if self._progress is None and wait:
            self.quiet_since = min(self.quiet_since, wait["since_ns"] / 1e9)
        if has_moved := self._progress not in (None, node.data.get("progress", 0)):
            self.move(now)
        if turn and turn.moves != self._turn_moves:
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
        if before and not self.is_still and (self.pause is None or (not self.pause.again and self.pause != before)):
            self.moved_at = now  # the time in that pause was excused, and must not count against what comes after it
            self.quiet_since = self.quiet_since if before.again and self.pause is None else now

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
        answered = not (self.has_rested or wait or self.pause) and self._was_answered(sample.call, now)
        self._note_call(sample.call, since, now)
        if sample.call.kind == "gpu":
            self.quiet_since, self.worked_at = min(self.quiet_since, sample.call.since), 0.0
        if in_one_wait or self.spins_on_gpu or sample.call.kind == "gpu" or sample.name.startswith(_WORK_WHEN_STUCK):
            return

        is_real = cpu / max(turns, 1) >= limits.REAL_TURN_S or cpu / seconds >= limits.BUSY_SHARE
        share = cpu / seconds if is_real else 0.0
        written, traffic = sample.file_bytes - before.file_bytes, sample.traffic - before.traffic
        # Libraries name their own threads, whose trickle of messages is a heartbeat and not a download.
        is_own = sample.name == self.process.main.sample.name
        is_busy = share >= limits.WORK_SHARE or self._runnable >= limits.STARVED_SAMPLES
        if is_busy or (written + traffic) / seconds >= limits.WORK_BYTES_PER_S:
            self.move(now, works=True)
        elif traffic or answered:
            self.move(now, works=is_own and (traffic > 0 or self._keeps_being_answered(now)))
        elif (share >= limits.OWN_SHARE or written > 0) and now - self._paused_at > seconds + limits.RETRY_GRACE_S:
            # What a loop of pauses does in between is for its traced turns to tell.
            self.moved_at, self.quiet_since = now, self.quiet_since if self.call.timed else now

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
        self.call = call
        # A stack dump interrupts a relative sleep, and the kernel then resumes it.
        is_same_try = _same_deadline(call, last) or (call == last and now < self._try_began_after + (last.timeout or 0))
        if call.timed and not is_same_try:
            self.tries, self._try_began, self._try_began_after = self.tries + 1, now, since
        is_recorded = self.pause or (self.node and self.node.wait)
        was_excused = last.kind == "gpu" or (last.timed and not is_recorded and not self.is_still)
        if was_excused and not call.timed and call.kind not in ("stopped", "gpu"):
            self.move(now)


class Process:
    def __init__(self, job: Job, sample: ProcessSample) -> None:
        self.job, self.sample, self.pid = job, sample, sample.pid
        self.threads: dict[int, Thread] = {}
        self.children: list[Process] = []
        self.pausing: list[Thread] = []
        self.recording: Recording | None = None
        self.finished_at = 0.0  # when its GPU, a thread, a timer or a child last got something done
        self.is_launcher = False

    @property
    def main(self) -> Thread:
        return self.threads.get(self.pid) or next(iter(self.threads.values()))

    @property
    def timers(self) -> tuple[Timer, ...]:
        timers = self.recording.timers if self.recording else ()
        return tuple(each for each in timers if each.kind != self.job.time_limit)

    @property
    def uses_gpu(self) -> bool:
        return self.recording is not None and self.recording.gpu_ops is not None

    @property
    def streams(self) -> tuple[BusyStream, ...]:
        return self.recording.streams if self.recording else ()

    @property
    def computed_at(self) -> float:
        return max(thread.worked_at for thread in self.threads.values())

    @property
    def worked_at(self) -> float:
        return max(self.finished_at, self.computed_at)

    def subtree(self) -> list[Process]:
        found = [self]
        for process in found:
            found += [child for child in process.children if child is not self]
        return found

    def add_threads(self, sample: ProcessSample, is_whole: bool, now: float) -> None:
        present = {each.tid: self.threads.get(each.tid) or Thread(self, each, now) for each in sample.threads}
        gone = [thread for tid, thread in self.threads.items() if tid not in present and is_whole]
        has_reaped = sample.reaped_cpu - self.sample.reaped_cpu > limits.REAPED_CPU_S
        if has_reaped or sample.gpu_changes != self.sample.gpu_changes or any(each.is_python for each in gone):
            self.finished_at = now
        self.sample, self.threads = sample, present if is_whole else self.threads | present


class Job:
    """What has to be remembered from one look to the next."""

    def __init__(self, stall_after: float, time_limit: str) -> None:
        self.time_limit = time_limit
        self.stall_after, self.quiet_after = stall_after, stall_after * limits.QUIET_STALLS
        self.processes: dict[int, Process] = {}
        self.leads: list[Thread] = []  # the main threads whose standing still means that the job does
        self.is_overdue = False  # a report may be due, and with it a stack dump
        self.now = 0.0
        self._steps = 0

    @property
    def members(self) -> list[Process]:
        return [each for each in self.processes.values() if each.sample.role != "stranger" and not each.is_launcher]

    def is_near(self, began: float, due: float, now: float) -> bool:
        return now < due + limits.WAKING_S and due - began <= limits.PATIENCE_STALLS * self.stall_after

    def thread(self, pid: int, tid: int) -> Thread | None:
        return self.processes[pid].threads.get(tid) if pid in self.processes else None

    def threads(self, processes: Iterable[Process]) -> Iterator[Thread]:
        return (thread for process in processes for thread in process.threads.values())

    def read(self, look: Look, graph: Graph) -> None:
        before, self.now = self.now, look.now_ns / 1e9
        self._find_processes(look)
        for thread in self.threads(self.processes.values()):
            thread.node, thread.pause = None, thread.pause if look.is_whole else None
        for recording in (each for each in look.recordings if each.pid in self.processes):
            process, turns = self.processes[recording.pid], {turn.thread: turn for turn in recording.turns}
            has_finished_ops = process.recording and process.recording.gpu_ops != recording.gpu_ops
            if has_finished_ops or any(before < timer.due <= self.now for timer in process.timers):
                process.finished_at = self.now
            process.recording = recording
            for node in graph.find(data["id"] for data in recording.nodes if data["kind"] == "thread"):
                if not node.gone and (found := process.threads.get(node.data["tid"])):
                    found.read_journal(node, turns.get(node.id), self.now)
            process.pausing = [each for each in process.threads.values() if each.pause and each.node]
        for sample in look.processes:
            for each in sample.threads:
                self.processes[sample.pid].threads[each.tid].read_sample(each, look.sampled_at)
        roots = [self.processes[pid] for pid in look.roots if pid in self.processes]
        if look.is_whole:
            self.leads = [lead.main for root in roots for lead in self._leads_from(root)]
        else:
            self.leads = [self.processes[each.pid].main for each in look.processes if each.threads]
        if look.steps != self._steps and len(self.leads) == 1:
            self.leads[0].move(self.now)
        self._steps = look.steps

    def _find_processes(self, look: Look) -> None:
        known, self.processes = self.processes, {} if look.is_whole else self.processes
        for sample in (each for each in look.processes if each.threads):
            process = known.get(sample.pid)
            if process is None or process.sample.start_ticks != sample.start_ticks:
                process = Process(self, sample)
            process.add_threads(sample, look.is_whole, look.sampled_at)
            self.processes[sample.pid] = process
        if look.is_whole:
            for process in known.values():
                process.children = []
                if process.pid not in self.processes and (parent := self.processes.get(process.sample.parent)):
                    parent.finished_at = self.now
            for process in self.processes.values():
                if parent := self.processes.get(process.sample.parent):
                    parent.children.append(process)

    def _leads_from(self, process: Process) -> list[Process]:
        """A shell, mpiexec or torchrun waits for as long as the job runs, which is no news."""
        launched = self.launched_by(process)
        process.is_launcher = bool(launched) and (process.is_launcher or _only_launches(process))
        return [lead for child in launched for lead in self._leads_from(child)] if process.is_launcher else [process]

    def launched_by(self, process: Process) -> list[Process]:
        """The children through which it runs other Python programs. Its own workers are not among them."""
        programs = [child for child in process.children if child.sample.role in ("", "run")]
        return [child for child in programs if any(each.sample.is_python for each in child.subtree())]


def _only_launches(process: Process) -> bool:
    main, sample = process.main, process.sample
    if not sample.is_python or sample.role == "run":
        return True
    site = (main.node and main.node.site) or (main.sample.stack.site if main.sample.stack else None)
    is_quiet = process.job.now - main.quiet_since >= process.job.quiet_after
    return is_quiet and site is not None and (not site.is_users or site.file.rpartition("/")[0].endswith("/bin"))


def _same_deadline(call: Call, other: Call) -> bool:
    return call.deadline is not None and other.deadline is not None and abs(call.deadline - other.deadline) < 0.005
