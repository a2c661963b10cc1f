"""Capturing launches into a CUDA graph, and replaying it as one op with the reads and writes that it captured."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hangsafe import _native
from hangsafe._device import dtypes
from hangsafe._device.cuda import control, rounded
from hangsafe._device.cuda.array import CudaArray, CudaStorage
from hangsafe._device.cuda.driver import CudaError
from hangsafe._device.cuda.stream import GRAPH_PROGRESS, WORD, Draw, Lane, Queue, Stream, Submission
from hangsafe._device.draws import repeatable
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape

# More branches in flight overlap better, but each keeps its inputs from being freed.
_OPEN_BRANCHES = 2
_LARGE_CACHE = 128 << 20


class _Branch(NamedTuple):
    reads: set[CudaStorage]
    writes: set[CudaStorage]
    memory: list[Any]
    done: list[Any]  # its event, once it has ended


class Graph(Queue):
    """Collects launches inside `capture()`. After that, `replay()` replays them on the stream that made it."""

    def __init__(self, stream: Stream, name: str) -> None:
        super().__init__(stream.backend)
        self.outside = stream
        self.name = name
        # Other threads record events on the stream itself at any time, so it is never the one that captures.
        if stream.capture_lanes is None:
            main = Lane(self.gpu.new_stream(urgent=True), stream.markers + GRAPH_PROGRESS * WORD)
            stream.capture_lanes = main, Lane(self.gpu.new_stream())
        self._main, self._side = stream.capture_lanes
        self.lane = self._main
        self._kept: list[CudaArray] = []  # constants that nothing else keeps alive
        self._masters: dict[rounded.Rounded, rounded.Master] = {}
        self.launched = 0
        self.marks_kernels = stream.marks_kernels
        self.on_replay: list[Callable[[int], None]] = []  # each gets the number of the replay's marker
        self._pool = self.backend.memory.new_pool(keeps_blocks=True)
        weakref.finalize(self, self._pool.retire).atexit = False
        self._executable: Any = None
        self._draws = 0
        self._random_base: CudaArray | None = None
        self._branches: collections.deque[_Branch] = collections.deque()
        # Storages are held weakly, to notice when the program has replaced a tensor that the graph uses.
        self._made: list[weakref.ref[CudaStorage]] = []
        self._reads: dict[weakref.ref[CudaStorage], Any] = {}
        self._writes: dict[weakref.ref[CudaStorage], Any] = {}
        self._lost: list[object] = []
        self._left_fresh: list[rounded.Master] = []

    @contextlib.contextmanager
    def capture(self, room: int) -> Iterator[None]:
        """`room` is how many bytes of large arrays the step is expected to have at once."""
        if self.backend.memory.cached() > _LARGE_CACHE:
            self.backend.memory.release()  # the uncaptured run's memory, which this pool cannot use
        # Neighbours within one block merge when they are freed, which saves a tenth of a ResNet-50's memory.
        with contextlib.suppress(self.gpu.out_of_memory):
            self._pool.malloc(room + room // 50)  # gaps would make the last large array take a block of its own
        for open_handle in self.outside.lane.libraries:  # opening one makes calls that a capture does not allow
            self.library(open_handle, self._main)
            self.library(open_handle, self._side)
        self.gpu.begin_capture(self._main.handle)
        try:
            with self.backend.redirected(self):
                yield
            self._join(len(self._branches))
            self.gpu.write_word(self._main.handle, self._main.marker, 0)
        except BaseException:
            self._abandon()
            raise
        finally:
            self._made = [reference for reference in self._made if reference() is not None]
            for storage in _alive(self._made):
                storage.stream = self.outside
        with _native.work("building a CUDA graph"):
            self._executable = self.gpu.end_capture(self._main.handle)
        for reference in self._writes:  # a write is ordered after all that a read is
            self._reads.pop(reference, None)
        self._left_fresh = [master for master in self._masters.values() if master.is_fresh()]
        self._distrust_copies()

    def _distrust_copies(self) -> None:
        """Capturing made 16-bit copies look fresh, but ran nothing."""
        for master in self._masters.values():
            master.copy.version = -1

    def _abandon(self) -> None:
        self.lane = self._main
        self._distrust_copies()
        with contextlib.suppress(CudaError):
            self._join(len(self._branches))
        with contextlib.suppress(CudaError):
            self.gpu.end_capture(self._main.handle)

    def is_current(self) -> bool:
        """Whether every tensor from outside the step that the graph uses is still in the program's hands."""
        return not self._lost

    def writes_to(self, array: CudaArray) -> bool:
        return weakref.ref(array.storage) in self._writes

    def replay(self) -> None:
        stream = self.outside
        for master in self._masters.values():
            master.freshen(stream)
        if self._random_base is not None:
            control.set_integers(stream, self._random_base, self.backend.generator.reserve(self._draws))
        stream.before_replay(_alive(self._reads), _alive([*self._writes, *self._made]))
        sequence = stream.mark(f"replay of {self.name}")
        for action in self.on_replay:
            action(sequence)
        with Submission(stream, "graph launch"):
            self.gpu.launch_graph(stream.lane.handle, self._executable)
        stream.mark("")
        for master in self._left_fresh:
            master.declare_fresh()

    def keep(self, array: CudaArray) -> CudaArray:
        self._kept.append(array)
        return array

    def uses_copy(self, master: rounded.Master) -> None:
        if master.weight.storage.stream is not self:
            self._masters[master.copy] = master

    @repeatable
    def next_draw(self) -> Draw:
        if self._random_base is None:
            self._random_base = self.outside.empty((2,), dtypes.int64)
        self._draws += 1
        return Draw(self._random_base, 0, self._draws - 1)

    def allocate(self, size: int) -> Any:
        try:
            memory = self._pool.malloc(size)
        except self.gpu.out_of_memory:
            raise self.backend.memory.exhausted(size) from None
        if self.lane is self._side:
            self._branches[-1].memory.append(memory)
        return memory

    def empty(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> CudaArray:
        array = super().empty(shape, dtype, strides)
        self.adopt(array.storage)
        return array

    def adopt(self, storage: CudaStorage) -> None:
        self._made.append(weakref.ref(storage))
        if self.lane is self._side:
            self._branches[-1].writes.add(storage)

    def before_read(self, storage: CudaStorage) -> None:
        storage.before_read()
        if storage.stream is not self:
            self._reads[weakref.ref(storage, self._lost.append)] = storage.memory
        if self.lane is self._side:
            self._branches[-1].reads.add(storage)
        elif any(storage in branch.writes for branch in self._branches):
            self._join(len(self._branches))

    def before_write(self, storage: CudaStorage) -> None:
        storage.before_write()
        if storage.stream is not self:
            self._writes[weakref.ref(storage, self._lost.append)] = storage.memory
        if self.lane is self._side:
            self._branches[-1].writes.add(storage)
        elif any(storage in branch.reads or storage in branch.writes for branch in self._branches):
            self._join(len(self._branches))

    @contextlib.contextmanager
    def branch(self) -> Iterator[None]:
        self._join(len(self._branches) + 1 - _OPEN_BRANCHES)
        self.gpu.wait_for(self._side.handle, self.gpu.record(self._main.handle))
        branch = _Branch(set(), set(), [], [])
        self._branches.append(branch)
        self.lane = self._side
        try:
            yield
        finally:
            self.lane = self._main
            branch.done.append(self.gpu.record(self._side.handle))

    def _join(self, count: int) -> None:
        """Makes the main lane wait for the oldest branches, after which their memory may be reused."""
        if count > 0:
            self.gpu.wait_for(self._main.handle, self._branches[count - 1].done[0])
            for _ in range(count):
                self._branches.popleft()

    def mark(self, op: str) -> int:
        self.launched += 1
        value = (_native.label(op) << 32 if op else 0) | self.launched
        self.gpu.write_word(self.lane.handle, self._main.marker, value)
        return self.launched


def _alive(references: Any) -> list[CudaStorage]:
    return [storage for reference in references if (storage := reference()) is not None]
