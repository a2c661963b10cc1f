"""Follows one thread from sample to sample: what it is blocked in, and when it last got anywhere."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from .. import procfs
from .calls import Call, call_of
from .files import OpenFiles

# These match csrc/watchdog/sampler.cpp, which judges for a job that has no watcher.
_OWN_SHARE, _NOTABLE_SHARE, _BUSY_SHARE = 0.01, 0.05, 0.3
_REAL_TURN_S = 300e-6
_NOTABLE_BYTES_PER_S = 16384
_WORK_WHEN_STUCK = ("hangsafe-watch", "NCCL ")

_TICK_S = 0.01
_STARVED_SAMPLES = 3
_STACK_DUMP_S = 1.0
_SWITCHES = re.compile(r"^voluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)
_BYTES = re.compile(r"^[rw]char:\s*(\d+)", re.MULTILINE)
_INNERMOST_ID = re.compile(r"^NSpid:.*?(\d+)$", re.MULTILINE)


@dataclass(frozen=True)
class Usage:
    cpu: float
    turns: int  # how often it was given a CPU


class Thread:
    def __init__(self, pid: int, tid: int, now: float, stall_after: float) -> None:
        self.pid, self.tid = pid, tid
        inner = _INNERMOST_ID.search(self._read("status"))
        self.own_id = int(inner[1]) if inner else tid  # as its own PID namespace has it
        self.call = Call("running")
        self.quiet_since = now
        self.vouched_quiet_since = math.inf  # on the job's own word, from before it was sampled
        self.ran_at = now
        self.sampled_at = now
        self.moves = 0  # samples that showed progress
        self.notable_at = 0.0  # when that was last more than a heartbeat's
        self.busy = False  # it is using a CPU in earnest
        self.spinning_since = 0.0  # if it is in a loop that does nothing but test a condition
        self.dozing_since = now  # since when it has been found asleep at every sample
        self.repeats_itself = False  # it is in a poll, whose few bytes are no progress
        self.is_heartbeat = False
        self.wakes_per_second = 0.0
        self.tries = 0  # different timed waits seen since it was last making progress
        self.try_began = now
        self._try_began_after = now
        self._stall_after = stall_after
        self._usage = self._read_usage()
        self._bytes = self._read_bytes()
        self._traffic: dict[str, tuple[int, str]] = {}
        # Libraries name their own threads, whose trickle of messages is a heartbeat and not a download.
        self._is_a_librarys = self._read("comm") != procfs.read(pid, "comm")
        self._runnable_samples = self._sleeps = 0
        self._odd_wake_at = self._first_answer_at = self._last_answer_at = -math.inf
        self._note_call(call_of(pid, tid), now)

    @property
    def try_ends(self) -> float | None:
        """The latest that its present timed wait can end."""
        return self.call.deadline if self.call.timeout is None else self.try_began + self.call.timeout

    def sample(self, now: float, files: OpenFiles) -> None:
        seconds, before = max(now - self.sampled_at, 1e-3), self._usage
        self._usage = self._read_usage()
        if self._usage != before and self._read("comm").startswith(_WORK_WHEN_STUCK):
            self.sampled_at = now
            return  # ours reads /proc for every thread, and those of NCCL spin for as long as a collective waits
        cpu, turns = self._usage.cpu - before.cpu, self._usage.turns - before.turns
        self.wakes_per_second = turns / seconds
        # Waking to poll, or to ask for the GIL, takes microseconds at each turn.
        real = cpu / max(turns, 1) >= _REAL_TURN_S or cpu / seconds >= _BUSY_SHARE
        share = cpu / seconds if real else 0.0
        written, answered = 0, False
        if self._usage != before or self.call.kind in ("running", "disk", "stopped", "unknown"):
            call = call_of(self.pid, self.tid)
            self._count_runnable(call)
            if self._usage != before:
                self.ran_at = now
                total = self._read_bytes()
                written, self._bytes = total - self._bytes, total
                answered = self._was_answered(call, now)
            self._note_call(call, now)
        self.busy = share >= _NOTABLE_SHARE or self._runnable_samples >= _STARVED_SAMPLES
        traffic = self._socket_bytes(files)
        self.sampled_at = now
        if self.busy or self.call.kind != "sleep":
            self.dozing_since, self.repeats_itself = now, False
        elif self.repeats_itself and written / seconds < _NOTABLE_BYTES_PER_S:
            written = 0
        if self.call.kind == "gpu":
            return  # spinning is not progress
        if self.busy or (traffic and not self._is_a_librarys) or (written + traffic) / seconds >= _NOTABLE_BYTES_PER_S:
            self.notable_at = now
        if answered and not self._is_a_librarys:
            self._note_answer(now)
        if self.busy or traffic or share >= _OWN_SHARE or written > 0 or answered:
            self.moved(now)

    def moved(self, now: float) -> None:
        self.moves += 1
        self.quiet_since, self.vouched_quiet_since = now, math.inf
        self.tries = int(self.call.timed)

    def _note_answer(self, now: float) -> None:
        """Messages that keep coming, as a pool's results do, are real work. One wake-up may be a stack dump's."""
        if now - self._last_answer_at > self._stall_after:
            self._first_answer_at = now
        self._last_answer_at = now
        if now - self._first_answer_at > min(_STACK_DUMP_S, self._stall_after / 4):
            self.notable_at = now

    def _count_runnable(self, call: Call) -> None:
        """On a crowded machine a worker gets little CPU, but unlike a poller it never gives it up."""
        if call.kind != "running":
            self._runnable_samples = 0
            return
        before, self._sleeps = self._sleeps, self._read_sleeps()
        self._runnable_samples = self._runnable_samples + 1 if self._sleeps == before else 1

    def _was_answered(self, call: Call, now: float) -> bool:
        """Whether a wait ended before its time. Nothing else shows a message on a Unix socket, or a lock hand-over."""
        last = self.call
        if last.kind in ("running", "unknown", "sleep", "stopped", "gpu") or call.kind == "stopped":
            return False
        if last.timeout is not None and now >= self._try_began_after + last.timeout:
            return False
        if last.deadline is not None and (now >= last.deadline or _same_deadline(call, last)):
            return False
        overdue = now - min(self.quiet_since, self.vouched_quiet_since) >= self._stall_after * 0.9
        if overdue and call.kind == "running":
            return False  # the next sample shows whether it was only on its way back into the same call
        if overdue and call == last:
            # Taking the report's stacks wakes every thread once, which must not clear the stall.
            since_last = now - self._odd_wake_at
            if since_last > self._stall_after + _STACK_DUMP_S:
                self._odd_wake_at = now
                return False
            return since_last > _STACK_DUMP_S
        return True

    def _note_call(self, call: Call, now: float) -> None:
        if self.call.kind == "gpu" and call.kind != "stopped":
            return
        if call.kind == "running" and self._runnable_samples < _STARVED_SAMPLES:
            return  # caught between two tries
        if self.call.kind == "sleep" and self.tries == 1 and call.kind not in ("sleep", "stopped", "unknown"):
            # The time in one sleep was excused, and must not count against whatever comes after it.
            self.call, self.try_began, self._try_began_after = call, now, self.sampled_at
            self.moved(now)
        elif call.timed and not _same_deadline(call, self.call):
            if call != self.call or not self._try_lasts_beyond(now):
                self.tries += 1
                self.try_began, self._try_began_after = now, self.sampled_at
        self.call = call

    def _try_lasts_beyond(self, now: float) -> bool:
        """For a relative sleep, which a stack dump interrupts and the kernel then resumes."""
        return self.call.kind == "sleep" and now < self._try_began_after + (self.call.timeout or 0)

    def _socket_bytes(self, files: OpenFiles) -> int:
        """Since the last sample, on the connections that it waits for. At least 1 if any of them has changed."""
        if self.call.kind not in ("io", "poll"):
            return 0
        before, self._traffic = self._traffic, files.traffic(self.pid, self.call.descriptors)
        pairs = ((before.get(link, after), after) for link, after in self._traffic.items())
        return sum(max(after[0] - earlier[0], 1) for earlier, after in pairs if earlier != after)

    def _read(self, name: str) -> str:
        return procfs.read(self.pid, f"task/{self.tid}/{name}")

    def _read_usage(self) -> Usage:
        fields = self._read("schedstat").split()
        if len(fields) == 3 and fields[0] != "0":
            return Usage(int(fields[0]) / 1e9, int(fields[2]))
        fields = self._read("stat").rpartition(")")[2].split()  # the kernel keeps no scheduler statistics
        return Usage(sum(map(int, fields[11:13])) * _TICK_S, self._read_sleeps())

    def _read_sleeps(self) -> int:
        switches = _SWITCHES.search(self._read("status"))
        return int(switches[1]) if switches else 0

    def _read_bytes(self) -> int:
        return sum(map(int, _BYTES.findall(self._read("io"))))


def _same_deadline(call: Call, other: Call) -> bool:
    return call.deadline is not None and other.deadline is not None and abs(call.deadline - other.deadline) < 0.005
