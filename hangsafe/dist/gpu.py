"""Collectives on GPU tensors: NCCL on hangsafe's streams and in its graphs, with each one recorded.

Nothing waits on the host when a collective is launched. Its marker is tied to its record, so a later sync of that
stream leads to it. After an abort the stream runs on with garbage, so the next sync raises.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hangsafe import _native, collectives
from hangsafe._base import capturing
from hangsafe._device.cuda import nccl
from hangsafe._device.cuda.backend import CudaBackend
from hangsafe._device.cuda.graph import Graph
from hangsafe._device.cuda.stream import Lane, Stream
from hangsafe.dist.calls import Call, Finish, grace_seconds
from hangsafe.dist.errors import DistError
from hangsafe.errors import DeadlockError

_MOST_AHEAD = 16  # launches; the journal shows only so many of a stream's dependencies
_SPIN_SECONDS = 0.005
_LAUNCH_SECONDS = 0.5  # a launch that takes longer is connecting to the other ranks
_CHECK_SECONDS = 0.5


class _Launch(NamedTuple):
    stream: Stream
    end: int  # the marker after it
    ops: list[collectives.Op]


class _Captured(NamedTuple):
    calls: list[tuple[Call, collectives.Site]]
    lane: Lane  # for those that overlap the rest of the step


class Nccl:
    def __init__(
        self, backend: CudaBackend, unique_id: bytes, record: collectives.World, fail: Callable[[Exception], None]
    ) -> None:
        self.backend = backend
        self._arguments = unique_id, record.rank, record.size
        self._group = record.group("nccl", device=True)
        self._fail_world = fail
        self._communicator: nccl.Communicator | None = None
        self._side: Stream | None = None
        self._launches: collections.deque[_Launch] = collections.deque()
        self._reaping = threading.Lock()
        self._graphs: weakref.WeakKeyDictionary[Graph, _Captured] = weakref.WeakKeyDictionary()
        self._error: Exception | None = None
        self._is_told = False
        backend.around_sync = self._around_sync
        self._pause = _native.Wait("collective", name="NCCL errors", provable=False, timeout=_CHECK_SECONDS, idle=True)
        threading.Thread(target=self._abort_on_error, name="NCCL errors", daemon=True).start()

    def start(self, call: Call, source: Any, target: Any, overlaps: bool) -> Finish:
        queue = self.backend.queue()
        if isinstance(queue, Graph):
            return self._capture(queue, call, source, target, overlaps)
        self._make_room()
        stream = self._side_stream() if overlaps else queue.outside
        addresses = stream.read(source), stream.write(target)
        op = call.enqueue(self._group)
        if self._communicator is None:
            self._connect(op)
        stream.node.depend(stream.mark(call.name), op.node)
        try:
            with stream.user_calls(call.name):
                self._launch(call, source, addresses, stream.lane, op)
        finally:
            self._launches.append(_Launch(stream, stream.mark(""), [op]))
        return lambda: None  # whichever stream next uses the array follows this one

    def fail(self, error: Exception) -> None:
        if self._error is None:
            self._error = error
            self._pause.wake()

    def raise_failure(self) -> None:
        if self._error is not None:
            self._is_told = True
            raise self._error

    def finish_all(self) -> None:
        """The other ranks need this one until its last collective is over."""
        for launch in list(self._launches):
            launch.stream.wait(launch.end)

    def _side_stream(self) -> Stream:
        if self._side is None:
            self._side = Stream(self.backend, f"{self.backend} gradient stream")
            self.backend.streams.append(self._side)
        return self._side

    def _connect(self, op: collectives.Op) -> None:
        with self._failing():
            with _native.work("starting NCCL"):
                self._communicator = nccl.Communicator(*self._arguments)
            with op.wait():
                self._poll(math.inf)

    def _launch(self, call: Call, like: Any, addresses: tuple[int, int], lane: Lane, op: collectives.Op | None) -> None:
        assert self._communicator is not None
        source, target = addresses
        count = math.prod(like.shape)
        with self._failing():
            if call.kind == "broadcast":
                self._communicator.broadcast(target, count * like.dtype.itemsize, call.root or 0, lane.handle)
            elif call.kind == "all_gather":
                self._communicator.all_gather(source, target, count * like.dtype.itemsize, lane.handle)
            else:
                self._communicator.all_reduce(target, count, like.dtype.name, call.op.value, lane.handle)
            if not self._poll(_LAUNCH_SECONDS):
                with op.wait() if op else _native.driver_wait(call.name):
                    self._poll(math.inf)

    def _poll(self, seconds: float) -> bool:
        assert self._communicator is not None
        started = time.monotonic()
        while not self._communicator.is_ready():
            self.raise_failure()
            waited = time.monotonic() - started
            if waited > seconds:
                return False
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 16, 0.01))
        return True

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except nccl.NcclError as error:
            self._give_up(error)
            self.raise_failure()

    def _give_up(self, error: nccl.NcclError) -> None:
        """NCCL says only that a connection broke. A watcher can say whose fault that is, so it goes first."""
        limit = time.monotonic() + grace_seconds()
        while self._error is None and time.monotonic() < limit:
            time.sleep(0.05)
        self._fail_world(DistError(f"rank {self._arguments[1]}: {error}"))

    def _abort_on_error(self) -> None:
        """On a thread of its own, because an abort can block for ever."""
        while self._error is None:
            with self._pause:
                self._pause.block()
                try:
                    # A kernel whose peer has gone never ends, and NCCL tells only those who ask.
                    if self._has_work() and self._communicator is not None:
                        self._communicator.is_ready()
                except nccl.NcclError as error:
                    self._give_up(error)
        if self._communicator is not None:
            self.backend.gpu.activate()
            with _native.Wait("collective", name="NCCL abort", provable=False, idle=True):
                self._communicator.abort()

    def _capture(self, graph: Graph, call: Call, source: Any, target: Any, overlaps: bool) -> Finish:
        if self._communicator is None:
            capturing.refuse("the first collective on a GPU", "make one before the step")
        gpu = graph.gpu
        if graph not in self._graphs:
            self._graphs[graph] = _Captured([], Lane(gpu.new_stream(urgent=True)))
            capturing.repeat(self._make_room)
            graph.on_replay.append(functools.partial(self._replay, graph.outside, self._graphs[graph].calls))
        calls, lane = self._graphs[graph]
        calls.append((call, _native.user_site()))
        addresses = graph.read(source), graph.write(target)
        if not overlaps:
            graph.mark(call.name)
            self._launch(call, source, addresses, graph.lane, None)
            graph.mark("")
            return lambda: None
        gpu.wait_for(lane.handle, gpu.record(graph.lane.handle))
        self._launch(call, source, addresses, lane, None)
        done = gpu.record(lane.handle)

        def join() -> None:
            graph.mark(call.name)
            gpu.wait_for(graph.lane.handle, done)
            graph.mark("")

        return join

    def _replay(self, stream: Stream, calls: list[tuple[Call, collectives.Site]], sequence: int) -> None:
        ops = [call.enqueue(self._group, site) for call, site in calls]
        for op in dict.fromkeys((ops[0], ops[-1])):  # they run in order, so the last stands for those in between
            stream.node.depend(sequence, op.node)
        self._launches.append(_Launch(stream, (sequence + 1) & 0xFFFFFFFF, ops))

    def _has_work(self) -> bool:
        """Whether a collective is unfinished. Records those that have finished."""
        with self._reaping:
            while self._launches and self._launches[0].stream.node.reached(self._launches[0].end):
                for op in self._launches.popleft().ops:
                    op.finish()
            return bool(self._launches)

    def _make_room(self) -> None:
        self.raise_failure()
        if self._has_work():
            for launch in list(self._launches)[:-_MOST_AHEAD]:
                launch.stream.wait(launch.end)

    @contextlib.contextmanager
    def _around_sync(self) -> Iterator[None]:
        try:
            yield
        except DeadlockError as error:
            if self._has_work():
                self._is_told = True
                self._fail_world(error)
            raise
        self._has_work()
        if not self._is_told:  # once only, so that the job can still save what it has
            self.raise_failure()
