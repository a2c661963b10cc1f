"""Recording the ops of one run of a step as values, and computing each when its memory is needed."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from hangsafe._base.capturing import CaptureError
from hangsafe._device import dtypes, layout
from hangsafe._device.array import LATER
from hangsafe._device.cuda import elementwise
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.fusion import launching
from hangsafe._device.cuda.fusion.grouping import MOST_SUMS, Cut, already_stored, group_for
from hangsafe._device.cuda.fusion.source import LONGEST_ROW
from hangsafe._device.cuda.fusion.spaces import COLUMN, Access, Misfit, Refine, Space
from hangsafe._device.cuda.fusion.values import (
    Call,
    DeferredArray,
    DeferredStorage,
    Map,
    Operand,
    Patchwork,
    Reduce,
    Run,
    Stored,
    Value,
    array_for,
)
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.elementwise import COMPARISONS
from hangsafe._device.interface import Scalar
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

FEWEST_ELEMENTS = 1 << 15  # a smaller op gains microseconds, and a new kernel takes a fifth of a second to compile
_DEEPEST = 40  # ops in a chain
_MOST_HELD = 16  # arrays that one value keeps alive
_MOST_INSTRUCTIONS = 256  # which keeps the parameters within CUDA's 4 KB
_PIECE = 2048  # of a row that is too long for one block


class Deferring:
    """Each method that records an op gives None if the op has to be launched the ordinary way."""

    def __init__(self, queue: Queue) -> None:
        self.backend: CudaBackend = queue.backend
        self._queue: Queue | None = queue  # until the step ends
        self._thread = threading.get_ident()
        # Another thread comes here only to read or overwrite the step's own tensors. Nothing waits for the engine or
        # overwrites anything while it holds this.
        self._lock = threading.RLock()
        self._storages: list[weakref.ref[DeferredStorage]] = []
        self._sums: list[weakref.ref[Reduce]] = []  # down columns: each waits for a kernel that passes over its input
        self.unfolded: dict[object, CudaArray] = {}  # see unfolding.py
        self._abandoned: list[weakref.ref[Value]] = []  # calls that have nothing left to wait for

    def is_deferred(self, x: CudaArray | Scalar) -> bool:
        return isinstance(x, DeferredArray) and x.storage.value is not None and x.storage.owner is self

    def is_large(self, shape: Shape) -> bool:
        return math.prod(shape) >= FEWEST_ELEMENTS

    def _takes(self, count: int, operands: Sequence[CudaArray | Scalar]) -> bool:
        while self._abandoned:
            if (value := self._abandoned.pop()()) is not None:
                self.settle(value)
        if not count or (count < FEWEST_ELEMENTS and not any(map(self.is_deferred, operands))):
            return False
        for x in operands:
            if isinstance(x, CudaArray):
                if not self.is_deferred(x):
                    _ = x.pointer  # which settles a value of another thread's step
                if x.storage.var is not None:
                    x.storage.before_read()
                if x.storage.var is not None or x.storage.exported:  # it may change with no word to us
                    return False
        return True

    def _operand(self, x: CudaArray | Scalar, shape: Shape) -> Operand | Scalar:
        if not isinstance(x, CudaArray):
            return x
        strides = layout.broadcast_strides(x.shape, x.strides, shape)
        value = x.storage.value if isinstance(x, DeferredArray) else None
        return Operand(Stored(x), 0, strides) if value is None else Operand(value, x.offset, strides)

    def _map(
        self,
        op: str,
        operands: Sequence[CudaArray | Scalar],
        shape: Shape,
        strides: Shape,
        working: DType,
        dtype: DType,
    ) -> Map:
        return Map(self, shape, strides, dtype, [self._operand(x, shape) for x in operands], op, working)

    def _array(self, value: Value) -> DeferredArray:
        array = array_for(value)
        self._storages.append(weakref.ref(array.storage))
        self._limit(value)
        return array

    def _limit(self, value: Value) -> None:
        if value.depth > _DEEPEST or len(value.held) > _MOST_HELD:
            self.settle(value)

    def empty(self, shape: Shape, dtype: DType, strides: Shape | None) -> CudaArray | None:
        if not self._takes(math.prod(shape), ()):
            return None
        return self._array(Patchwork(self, shape, strides or layout.row_major(shape), dtype))

    def map(
        self, op: str, operands: Sequence[CudaArray | Scalar], shape: Shape, dtype: DType, strides: Shape
    ) -> CudaArray | None:
        if not self._takes(math.prod(shape), operands):
            return None
        result = dtypes.bool_ if op in COMPARISONS else dtype
        with self._lock:
            x = operands[0]
            if op != "copy" or not isinstance(x, DeferredArray) or x.storage.owner is not self:
                return self._array(self._map(op, operands, shape, strides, dtypes.working(dtype), result))
            # Autocast rounds one input anew for each product that reads it. The second time, the first is copied.
            key = x.storage.version, x.offset, x.shape, x.strides, shape, strides, dtype
            twin = x.storage.last_cast[1]() if x.storage.last_cast and x.storage.last_cast[0] == key else None
            if twin is not None and not twin.version and twin.var is None:
                same = DeferredArray(twin, 0, shape, strides, dtype)
                return self._array(self._map(op, [same], shape, strides, dtypes.working(dtype), dtype))
            out = self._array(self._map(op, operands, shape, strides, dtypes.working(dtype), dtype))
            x.storage.last_cast = key, weakref.ref(out.storage)
            return out

    def write(self, op: str, operands: Sequence[CudaArray | Scalar], dtype: DType, out: CudaArray) -> CudaArray | None:
        """A storage that has no memory yet just comes to stand for a new value."""
        if not self.is_deferred(out) or not self._takes(math.prod(out.shape), (*operands, out)):
            return None
        assert isinstance(out, DeferredArray)
        out.storage.retire_value()
        with self._lock:
            old, working = out.storage.value, dtypes.working(dtype)
            if old is None:
                return None
            new: Value
            if math.prod(out.shape) == old.count and layout.is_dense(out.shape, out.strides):
                new = self._map(op, operands, out.shape, out.strides, working, out.dtype)
            else:
                base, window = _as_patchwork(old), _window(old, out)
                if base is None or window is None or any(getattr(x, "storage", None) is out.storage for x in operands):
                    return None
                strides = layout.strides_in_order(out.shape, layout.axis_order(out.strides))
                patch = window, self._map(op, operands, out.shape, strides, working, out.dtype)
                new = Patchwork(self, old.shape, old.strides, old.dtype, base.fill, [*base.patches(), patch])
            out.storage.stand_for(new)
            self._limit(new)
        return out

    def reduce(self, op: str, x: CudaArray, axes: Shape, dtype: DType, scale: float) -> CudaArray | None:
        axes = tuple(axis for axis in axes if x.shape[axis] != 1)
        working = dtypes.working(dtype if op == "sum" else x.dtype)
        if op.startswith("arg") or not axes or not working.is_floating_point:
            return None
        strides = layout.dense_like(x.shape, x.strides)
        order = [axis for axis in layout.axis_order(strides) if x.shape[axis] != 1]
        inner = order[max((at + 1 for at, axis in enumerate(order) if axis not in axes), default=0) :]
        length = math.prod(x.shape[axis] for axis in inner)
        outer = tuple(axis for axis in axes if axis not in inner)
        if (outer or length > LONGEST_ROW) and (op != "sum" or working is not dtypes.float32):
            return None
        if (length > LONGEST_ROW and length % (_PIECE // 32)) or not self._takes(math.prod(x.shape), (x,)):
            return None
        if outer and inner:
            columns = self.reduce(op, x, outer, working, 1.0)
            return columns and self.reduce(op, columns, tuple(inner), dtype, scale)
        with self._lock:
            body = self._map("copy", (x,), x.shape, strides, working, working)
            if length > LONGEST_ROW:
                return self._reduce_long_rows(body, axes, length, dtype, scale)
            total = Reduce(body, axes, dtype, op, scale)
            out = self._array(total)
            if outer:
                self._sums.append(weakref.ref(total))
                for oldest in self._waiting_sums()[:-MOST_SUMS]:  # each keeps its input alive
                    self.settle(oldest)
            return out

    def _reduce_long_rows(self, body: Map, axes: Shape, length: int, dtype: DType, scale: float) -> CudaArray | None:
        piece = math.gcd(length, _PIECE)
        folded = body.count // length, length // piece, piece
        columns = self.reduce("sum", array_for(body).view(folded, layout.row_major(folded)), (1,), body.dtype, 1.0)
        sums = columns and self.reduce("sum", columns, (2,), dtype, scale)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(body.shape))
        return sums and sums.view(shape, layout.strides_in_order(shape, layout.axis_order(body.strides)))

    def call(
        self,
        run: Run,
        arrays: Sequence[CudaArray],
        shape: Shape,
        strides: Shape,
        dtype: DType,
        may_overwrite: bool = False,
    ) -> CudaArray | None:
        """Stands for `run(queue, *arrays)`."""
        _ = [x.pointer for x in arrays]
        if not self._takes(math.prod(arrays[0].shape), arrays):
            return None
        with self._lock:
            value = Call(self, shape, strides, dtype, run, arrays)
            value.may_overwrite = may_overwrite
            return self._array(value)

    def compute_by(self, x: CudaArray, run: Run) -> None:
        """If `x` is a call that has not been made, it lets go of its arrays, and stands for `run(queue)`."""
        with self._lock:
            if isinstance(x, DeferredArray) and isinstance(value := x.storage.value, Call):
                value.run, value.operands = run, ()

    def compute_without(self, x: CudaArray, awaited: object) -> None:
        """Has `x` computed soon after `awaited` is gone, so that it does not keep its operands alive for nothing."""
        if isinstance(x, DeferredArray) and (value := x.storage.value) is not None:
            weakref.finalize(awaited, self._abandoned.append, weakref.ref(value))

    def arguments_of(self, x: CudaArray, run: Run) -> list[CudaArray] | None:
        """The arrays, if `x` is the whole result of a call of `run` that has not been made."""
        with self._lock:
            value = x.storage.value if isinstance(x, DeferredArray) and x.storage.var is None else None
            if self is not self.backend.deferring() or not isinstance(value, Call):
                return None
            if value.run is not run or value.shape != x.shape:
                return None
            return value.arrays() if layout.same_layout(x.shape, x.strides, value.strides) else None

    def _waiting_sums(self) -> list[Reduce]:
        waiting = [total for ref in self._sums if (total := ref()) is not None and total.array is None]
        self._sums = list(map(weakref.ref, waiting))
        return waiting

    def original(self, x: CudaArray, *types: DType) -> CudaArray:
        """If `x` is a deferred copy of what is in memory, or a cast of one of these types, that, where it is."""
        with self._lock, contextlib.suppress(Misfit, Refine, Cut):
            value = x.storage.value if isinstance(x, DeferredArray) and x.storage.var is None else None
            space, access = Space(x.shape, (COLUMN,) * len(x.shape)), Access(x.offset, x.strides)
            passed: set[DType] = set()
            while isinstance(value, Map) and value.op == "copy" and value.array is None and value.sources():
                operand = cast(Operand, value.operands[0])
                passed.add(value.dtype)
                access = space.through(access, value.axes, operand.offset)
                value = operand.source
            if isinstance(value, Call):
                self.settle(value)
            source = (value.array or already_stored(value)) if value else None
            if (
                source is not None
                and source.dtype in (x.dtype, *types)
                and passed <= {x.dtype, source.dtype, dtypes.working(x.dtype)}  # so nothing else has rounded it
                and not layout.may_overlap(x.shape, access.strides)
            ):
                return source.view(x.shape, access.strides, access.offset)
        return x

    def _is_foreign_to_capture(self) -> bool:
        queue = self._queue
        return queue is not None and queue is not queue.outside and threading.get_ident() != self._thread

    def before_overwrite(self, value: Value) -> object:
        # A graph reads its inputs when it is replayed, so what other threads do to them now is nothing to it.
        if value.array is None and self._is_foreign_to_capture():
            return LATER
        with self._lock:
            # What is only a step on the way to other values need not be stored itself.
            if value.array is None and value.live_storage() is None:
                for user in list(value.users):
                    self.before_overwrite(user)
            else:
                self.settle(value)
        return None

    def settle(self, value: Value) -> None:
        """Puts the value into memory."""
        with self._lock:
            if value.array is None and self._is_foreign_to_capture():
                raise CaptureError("a tensor of a step that another thread is capturing has no value yet")
            if value.array is None:
                own = self._queue if threading.get_ident() == self._thread else None
                self._compute(own or self.backend.queue().outside, value, None)

    def _compute(self, queue: Queue, root: Value, into: CudaArray | None) -> None:
        if isinstance(root, Call):
            _finish(queue, root, root.make(queue))
        while root.array is None:
            try:
                if isinstance(root, Patchwork) and not root.windows:
                    raise Cut(root)
                group = group_for(root, [] if into else self._waiting_sums(), into)
                if len(group.instructions) > _MOST_INSTRUCTIONS:
                    raise Cut(_halfway(root))
            except Cut as cut:
                first = cut.value
            else:
                for value, array in launching.launch(queue, group, into).items():
                    _finish(queue, value, array)
                if into is not None:
                    return
                continue
            if first is root:
                assert isinstance(root, Patchwork)
                self._assemble(queue, root)
            else:
                self._compute(queue, first, None)
        if into is not None:
            elementwise.copy(queue, root.array, into)

    def _assemble(self, queue: Queue, value: Patchwork) -> None:
        """Writes each patch with a kernel of its own."""
        out = queue.empty(value.shape, value.dtype, value.strides)
        if value.fill is not None:
            elementwise.copy(queue, value.fill, out)
        steps = [value.strides[axis] for axis in value.order]
        for window, patch in value.patches():
            moving = iter(span.step * step for span, step in zip(window, steps, strict=True) if len(span) > 1)
            strides = dict(zip(patch.order, moving, strict=True))
            start = sum(span.start * step for span, step in zip(window, steps, strict=True))
            place = out.view(patch.shape, tuple(strides.get(axis, 0) for axis in range(len(patch.shape))), start)
            self._compute(queue, patch, place)
        _finish(queue, value, out)

    def finish(self) -> None:
        """Computes whatever outlives the step, newest first, since its kernel may store older values on the way."""
        self.unfolded.clear()
        while self._storages:
            if (storage := self._storages.pop()()) is not None:
                storage.settle()

    def close(self) -> None:
        """Whatever is left, after an error, is computed by the thread that needs it."""
        self._queue = None


def _finish(queue: Queue, value: Value, made: CudaArray) -> None:
    if (storage := value.live_storage()) is not None:
        storage.memory, storage.address, storage.stream = made.storage.memory, made.pointer, queue
        queue.adopt(storage)
        storage.value = None
        if (moments := made.storage.moments) is not None:
            storage.moments = moments._replace(version=storage.version)
        made = DeferredArray(storage, 0, value.shape, value.strides, value.dtype)
        for user in value.users:
            storage.launch_before_overwrite(user)
    value.array, value.operands = made, ()


def _halfway(value: Value) -> Value:
    """A deferred value that about half of the longest chain to this one leads to."""
    chain = [value]
    while deferred := [source for source in chain[-1].sources() if source.array is None]:
        chain.append(max(deferred, key=lambda source: source.depth))
    return chain[len(chain) // 2]


def _as_patchwork(value: Value) -> Patchwork | None:
    if isinstance(value, Map) and value.op == "copy" and not isinstance(fill := value.operands[0], Operand):
        return Patchwork(value.owner, value.shape, value.strides, value.dtype, fill)
    return value if isinstance(value, Patchwork) else None


def _window(whole: Value, part: CudaArray) -> list[range] | None:
    """Where `part` lies along each of the whole's axes, if each of its own runs along a different one of those."""
    space = Space(part.shape, (COLUMN,) * len(part.shape))
    try:
        sizes = tuple(whole.shape[axis] for axis in whole.order)
        coordinates = space.coordinates(Access(part.offset, part.strides), sizes)
    except (Misfit, Refine):
        return None
    if layout.may_overlap(part.shape, part.strides) or any(len(each.multiples) > 1 for each in coordinates):
        return None
    return [range(start, last + 1, max(multiples.values(), default=1)) for start, multiples, last in coordinates]
