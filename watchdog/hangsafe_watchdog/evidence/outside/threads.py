"""Reads one thread's counters, and the call that it is blocked in."""

from __future__ import annotations

import re
from dataclasses import replace

from hangsafe._diagnosis.facts import Call, ThreadSample

from .. import procfs
from .calls import call_of
from .files import OpenFiles

_TICK_S = 0.01
_SWITCHES = re.compile(r"^voluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)
_BYTES = re.compile(r"^[rw]char:\s*(\d+)", re.MULTILINE)
_INNERMOST_ID = re.compile(r"^NSpid:.*?(\d+)$", re.MULTILINE)


class Thread:
    def __init__(self, pid: int, tid: int, is_contained: bool) -> None:
        self.pid, self.tid = pid, tid
        inner = _INNERMOST_ID.search(self._read("status")) if is_contained else None
        self.own_id = int(inner[1]) if inner else tid  # as its own PID namespace has it
        self.sample = ThreadSample(tid, "", Call("running"))
        self.ran_at = 0.0
        self.cuda_call: Call | None = None  # set by `spins`, in place of "running"
        self._connections: dict[str, tuple[int, str]] = {}

    @property
    def call(self) -> Call:
        return self.cuda_call if self.cuda_call and self.sample.call.kind != "stopped" else self.sample.call

    def read(self, now: float, files: OpenFiles) -> None:
        """One small file, unless the thread has run."""
        before, (cpu, queued, turns) = self.sample, self._usage()
        if (cpu, turns) != (before.cpu, before.turns) or before.call.kind in ("running", "disk", "stopped"):
            call, self.ran_at = call_of(self.pid, self.tid) or before.call, now
            sleeps = self._sleeps() if call.kind == "running" else 0
            written = sum(map(int, _BYTES.findall(self._read("io"))))
            name = self._read("comm").strip()
            self.sample = ThreadSample(self.tid, name, call, cpu, turns, sleeps, written, before.traffic, queued=queued)
        if self.call.kind in ("io", "poll"):
            earlier, self._connections = self._connections, files.traffic(self.pid, self.call.descriptors)
            pairs = ((earlier.get(link, after), after) for link, after in self._connections.items())
            if moved := sum(max(after[0] - was[0], 1) for was, after in pairs if was != after):
                self.sample = replace(self.sample, traffic=self.sample.traffic + moved)

    def _read(self, name: str) -> str:
        return procfs.read(self.pid, f"task/{self.tid}/{name}")

    def _usage(self) -> tuple[float, float, int]:
        fields = self._read("schedstat").split()
        if len(fields) == 3 and fields[0] != "0":
            return int(fields[0]) / 1e9, int(fields[1]) / 1e9, int(fields[2])
        fields = self._read("stat").rpartition(")")[2].split()  # the kernel keeps no scheduler statistics
        return sum(map(int, fields[11:13])) * _TICK_S, 0.0, self._sleeps()

    def _sleeps(self) -> int:
        switches = _SWITCHES.search(self._read("status"))
        return int(switches[1]) if switches else 0
