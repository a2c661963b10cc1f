"""Streams: launching in order, ordering among streams, progress markers and the recorded sync.

A thread borrows a stream for as long as it lives. Memory pools, scratch space and library handles belong to the
stream, so threads share nothing, and a thread that ends leaves nothing behind.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from hangsafe import _native
from hangsafe._base import settings
from hangsafe._device.cuda.array import CudaArray, CudaStorage
from hangsafe._device.cuda.driver import CudaError
from hangsafe._device.draws import from_generator, repeatable
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape, row_major

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend
    from hangsafe._device.cuda.rounded import Master

SCRATCH_WORDS = 1 << 15
WORD = 8
_STAGING_WINDOW = 256 << 20
# A stream's four words in the journal.
PROGRESS, GRAPH_PROGRESS, FAULT_LABEL, FAULT_INDEX = range(4)


_new = object.__new__
Opener = Callable[["Queue", "Lane"], Any]


class Draw(NamedTuple):
    """One use of the random generator. In a graph, `base` holds each replay's seed and first number."""

    base: CudaArray | None
    seed: int
    number: int


class Lane:
    """A CUDA stream, with the library handles that are bound to it."""

    def __init__(self, cuda_stream: Any, marker: int = 0) -> None:
        self.cuda_stream = cuda_stream
        self.marker = marker  # where its kernels say that they have started, if anywhere
        self.handle: int = cuda_stream.ptr
        self.libraries: dict[Opener, Any] = {}


class Queue(ABC):
    """Where ops are launched: a stream, or a graph that is being captured."""

    backend: CudaBackend
    lane: Lane
    outside: Stream  # runs things now, even during a capture
    launched: int
    marks_kernels: bool

    def __init__(self, backend: CudaBackend) -> None:
        self.backend = backend
        self.gpu = backend.gpu

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """Bytes at `ptr`. Ops that are already launched may go on using them after the result is dropped."""

    @abstractmethod
    def before_read(self, storage: CudaStorage) -> None:
        """Makes the next launch come after whatever wrote the storage."""

    @abstractmethod
    def before_write(self, storage: CudaStorage) -> None:
        """The same, and after whatever reads it."""

    read = _native.read_array
    write = _native.write_array

    @abstractmethod
    def mark(self, op: str) -> int:
        """Writes a marker for an op that cannot write its own, and returns its number."""

    def library(self, open_handle: Opener, lane: Lane | None = None) -> Any:
        """The lane's handle for a library, opened at its first use."""
        lane = lane or self.lane
        if open_handle not in lane.libraries:
            lane.libraries[open_handle] = open_handle(self, lane)
        return lane.libraries[open_handle]

    def library_call(self, op: str) -> contextlib.AbstractContextManager[object]:
        """Surrounds a launch by cuDNN or cuBLAS."""
        return contextlib.nullcontext()

    def user_calls(self, op: str) -> contextlib.AbstractContextManager[object]:
        """Surrounds a user's own calls into CUDA, any of which may block, once `mark` has named them."""
        return contextlib.nullcontext()

    def branch(self) -> contextlib.AbstractContextManager[object]:
        """Ops launched inside may run beside the ones that follow. They must not use the scratch space."""
        return contextlib.nullcontext()

    def keep(self, array: CudaArray) -> CudaArray:
        """For a constant that was made `outside`: a graph needs it for as long as it lives."""
        return array

    def adopt(self, storage: CudaStorage) -> None:  # noqa: B027
        """The storage has taken over the memory of an array that `empty` made."""

    def uses_copy(self, master: Master) -> None:  # noqa: B027
        """A graph checks before each replay that the weight has not changed since its 16-bit copy was made."""

    @repeatable
    def next_draw(self) -> Draw:
        return Draw(None, *(from_generator() or self.backend.generator.reserve(1)))

    def empty(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> CudaArray:
        # Calling the two constructors would take as long as all the rest.
        array: Any = _new(CudaArray)
        storage = array.storage = _new(CudaStorage)
        memory = storage.memory = self.allocate(prod(shape) * dtype.itemsize)
        storage.stream, storage.version = self, 0
        array.backend, array.pointer, array.dtype = self.backend, memory.ptr, dtype
        array.shape, array.strides = shape, strides or row_major(shape)
        return array


class _Lent:
    """Memory that several streams have used. Its pool reuses it in the order of one stream, so the others hold it."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self.users: set[Stream] = set()

    def __del__(self) -> None:
        for stream in self.users:
            stream.hold(self.memory)


class Stream(Queue):
    """Only the thread that has borrowed it may launch on it."""

    def __init__(self, backend: CudaBackend, name: str) -> None:
        super().__init__(backend)
        self.outside = self
        self.lane = Lane(self.gpu.new_stream())
        self.capture_lanes: tuple[Lane, Lane] | None = None
        self.pool = backend.memory.new_pool()
        self.launched = 0  # counted after each launch, so an event recorded now covers this many
        self.last_marked = 0  # the number of the last explicit marker; one follows any op that may never end
        self.has_faulted = False
        self.node = _native.Stream(name)
        self._place_markers()
        self._followed: dict[Stream, int] = {}
        self._held: collections.deque[tuple[int, Any]] = collections.deque()
        self._held_for_others: collections.deque[tuple[int, Any, Any]] = collections.deque()
        self._releasing = threading.Lock()
        self._staged = 0
        self._window_end: int | None = None
        # Zeros for reductions across blocks. Each kernel that uses them leaves them zero.
        self._scratch = self.allocate(SCRATCH_WORDS * WORD)
        self.scratch: int = self._scratch.ptr
        zeros = self.gpu.pinned(SCRATCH_WORDS * WORD)
        ctypes.memset(zeros.ptr, 0, SCRATCH_WORDS * WORD)
        self.copy(self.scratch, zeros.ptr, SCRATCH_WORDS * WORD, zeros)

    def _place_markers(self) -> None:
        region, size = _native.marker_region()
        mapped = self.gpu.map_host(region, size)
        host = self.node.marker_address
        if mapped is None:
            self._own_markers = self.gpu.pinned(4 * WORD)
            host = self.markers = self._own_markers.ptr
            ctypes.memset(host, 0, 4 * WORD)
            self.node.read_marker_from(host)
        else:
            self.markers = mapped + host - region
        self.words = (ctypes.c_uint64 * 4).from_address(host)
        self.fault: int = self.markers + FAULT_LABEL * WORD
        self.lane.marker = self.markers
        self.marks_kernels = settings.current().markers

    def allocate(self, size: int) -> Any:
        if self._held or self._held_for_others:
            self.release_finished()
        try:
            return self.pool.malloc(size)
        except self.gpu.out_of_memory:
            pass
        self.synchronize()
        return self.backend.memory.allocate_after_release(self.pool, size)

    def before_read(self, storage: CudaStorage) -> None:
        if storage.var is not None:
            storage.before_read()
        if storage.stream is not self and self not in storage.readers:
            self._borrow(storage)
            with self.backend.sharing:
                storage.readers |= {self}

    def before_write(self, storage: CudaStorage) -> None:
        storage.before_write()
        if storage.stream is not self:
            self._borrow(storage)
            storage.stream = self
        if storage.readers:
            for reader in storage.readers - {self}:
                self.follow(reader)
            storage.readers = frozenset()

    def before_replay(self, reads: list[CudaStorage], writes: list[CudaStorage]) -> None:
        for storage in reads:
            self.before_read(storage)
        for storage in writes:
            if storage.stream is not self or storage.var is not None or storage.readers or storage.on_overwrite:
                self.before_write(storage)
            else:
                storage.version += 1

    def _borrow(self, storage: CudaStorage) -> None:
        self.follow(storage.stream.outside)
        self.lend(storage)

    def lend(self, storage: CudaStorage) -> None:
        """Keeps memory that is not from this stream's pool in place for as long as this stream needs it."""
        with self.backend.sharing:
            if type(storage.memory) is not _Lent:
                storage.memory = _Lent(storage.memory)
            storage.memory.users.add(self)

    def follow(self, other: Stream) -> None:
        """Orders whatever is launched here from now on after whatever has been launched there."""
        launched = other.launched
        if other is self or self._followed.get(other) == launched:
            return
        self.node.depend(self.mark("wait for another stream"), other.node)
        with _native.driver_wait("stream event"):
            self.gpu.wait_for(self.lane.handle, other.record())
        self._followed[other] = launched
        self.mark("")

    def record(self) -> Any:
        """An event after everything so far. Any thread may ask."""
        return self.gpu.record(self.lane.handle)

    def mark(self, op: str) -> int:
        """With no `op`, the marker only says that everything before it has finished."""
        sequence = self.node.next()
        with _native.driver_wait("kernel launch"):
            self.gpu.write_word(self.lane.handle, self.markers, (_native.label(op) << 32 if op else 0) | sequence)
        self.last_marked = sequence
        return sequence

    def library_call(self, op: str) -> contextlib.AbstractContextManager[object]:
        self.node.next()
        return Submission(self, op)

    def user_calls(self, op: str) -> contextlib.AbstractContextManager[object]:
        return Submission(self, op)

    def staging(self, size: int) -> Any:
        """A pinned buffer. Waits first if too much is queued, so that pinned memory stays bounded."""
        self._staged += size
        if self._staged > _STAGING_WINDOW:
            if self._window_end is not None:
                self.wait(self._window_end)
            self._staged, self._window_end = size, self.mark("")
        self.release_finished()
        with _native.driver_wait("cudaHostAlloc"):
            return self.gpu.pinned(size)

    def copy(self, target: int, source: int, size: int, buffer: Any) -> int:
        """Copies to or from a pinned `buffer`, and returns the number to `wait` for."""
        with self.library_call("memory copy"):
            self.gpu.copy(self.lane.handle, target, source, size)
        sequence = self.mark("")
        self.hold(buffer)
        return sequence

    def hold(self, memory: Any) -> None:
        """Keeps `memory` from reuse until everything launched so far has finished. Any thread may ask."""
        sequence = self.node.submitted
        if not self._has_finished(sequence):
            self._held.append((sequence, memory))

    def hold_for(self, foreign: int, memory: Any) -> None:
        """The same for another library's stream."""
        self._held_for_others.append((foreign, self.gpu.record_foreign(foreign), memory))

    def _has_finished(self, sequence: int) -> bool:
        return self.words[PROGRESS] == sequence or self.node.reached((sequence + 1) & 0xFFFFFFFF)

    def release_finished(self) -> None:
        if self._releasing.acquire(blocking=False):
            try:
                while self._held and self._has_finished(self._held[0][0]):
                    self._held.popleft()
                for _ in range(len(self._held_for_others)):
                    foreign, event, memory = self._held_for_others.popleft()
                    if event is None:
                        self.hold_for(foreign, memory)
                    elif not self.gpu.has_passed(event):
                        self._held_for_others.append((foreign, event, memory))
            finally:
                self._releasing.release()

    def synchronize(self) -> None:
        self.wait(self.mark(""))

    def wait(self, sequence: int) -> None:
        with self.backend.around_sync():
            self.node.wait(sequence, self._check)
        self.release_finished()
        if self.words[FAULT_LABEL]:
            op, index = self._describe(FAULT_LABEL), ctypes.c_int64(self.words[FAULT_INDEX]).value
            self.words[FAULT_LABEL] = 0
            raise IndexError(f"{op} got the index {index}, which is out of range")

    def _check(self) -> None:
        try:
            self.gpu.check(self.lane.handle)
        except CudaError as error:
            self.has_faulted = True
            last = self.last_op()
            raise CudaError(f"{error}. The last op to start was {last}. This process can no longer use CUDA") from None

    def last_op(self) -> str:
        return self._describe(GRAPH_PROGRESS if self.words[GRAPH_PROGRESS] else PROGRESS)

    def _describe(self, word: int) -> str:
        label = self.words[word] >> 32
        if not label:
            return "an unmarked op"
        name, file, line = _native.describe_label(label)
        return f"{name} at {file}:{line}"


class Submission:
    """Surrounds a call that adds work to a stream, and that blocks if the stream's queue is full."""

    __slots__ = ("_stream", "_wait")

    def __init__(self, stream: Stream, op: str) -> None:
        self._stream = stream
        self._wait = _native.driver_wait(op)

    def __enter__(self) -> None:
        self._wait.__enter__()

    def __exit__(self, *error: object) -> None:
        self._wait.__exit__(*error)
        self._stream.launched += 1
