"""What a deferred op would compute, and the arrays that stand for it until then.

A value never changes, and points only at its operands. So reference counts tell which values are still wanted: those
whose storage is alive, and those that such values read.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from hangsafe._device import layout
from hangsafe._device.cuda.array import CudaArray, CudaStorage
from hangsafe._device.cuda.elementwise import collapse
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Scalar
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from hangsafe._device.cuda.fusion.deferring import Deferring

Run = Callable[..., CudaArray]


class Operand(NamedTuple):
    """Where the elements are in `source`, for each axis of the value that reads them."""

    source: Value
    offset: int
    strides: Shape


class Value:
    """A dense array's elements. Once they are in memory, `array` has them and the operands are let go."""

    array: CudaArray | None = None
    storage: weakref.ref[DeferredStorage] | None = None

    def __init__(
        self, owner: Deferring, shape: Shape, strides: Shape, dtype: DType, operands: Sequence[Operand | Scalar] = ()
    ) -> None:
        self.owner = owner
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self.count = math.prod(shape)
        self.operands = operands
        self.users: weakref.WeakSet[Value] = weakref.WeakSet()
        self.depth = 0
        self.held: set[int] = set()  # the ids of the storages that it keeps alive
        for source in self.sources():
            if source.array is None:
                source.users.add(self)
                self.depth = max(self.depth, source.depth + 1)
                self.held |= source.held
            else:
                source.array.storage.launch_before_overwrite(self)
                self.held.add(id(source.array.storage))

    def sources(self) -> list[Value]:
        return [each.source for each in self.operands if isinstance(each, Operand)]

    def live_storage(self) -> DeferredStorage | None:
        return self.storage() if self.storage else None

    def launch(self) -> object:
        return self.owner.before_overwrite(self)

    @cached_property
    def order(self) -> list[int]:
        """The axes that matter, from outermost to innermost in memory."""
        return [axis for axis in layout.axis_order(self.strides) if self.shape[axis] != 1]


class Stored(Value):
    """An operand that was in memory already. Its offsets count from the array's first element."""

    def __init__(self, array: CudaArray) -> None:
        self.array, self.dtype, self.operands = array, array.dtype, ()


class Map(Value):
    """An elementwise op, computed in the type `working`."""

    def __init__(
        self,
        owner: Deferring,
        shape: Shape,
        strides: Shape,
        dtype: DType,
        operands: Sequence[Operand | Scalar],
        op: str,
        working: DType,
    ) -> None:
        super().__init__(owner, shape, strides, dtype, operands)
        self.op, self.working = op, working

    @cached_property
    def axes(self) -> list[Shape]:
        """The fewest axes, outermost first: their sizes, and then each operand's strides."""
        strides = [each.strides if isinstance(each, Operand) else (0,) * len(self.shape) for each in self.operands]
        return fewest_axes(self, strides)


def fewest_axes(value: Value, strides: Sequence[Shape]) -> list[Shape]:
    return list(zip(*reversed(collapse(value.shape, strides, value.order)), strict=True))


class Reduce(Value):
    """A sum or an extreme of `body` along its rows, which are its innermost axes, or down its columns."""

    def __init__(self, body: Map, axes: Shape, dtype: DType, op: str, scale: float) -> None:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(body.shape))
        strides = layout.strides_in_order(shape, layout.axis_order(body.strides))
        super().__init__(body.owner, shape, strides, dtype, [Operand(body, 0, body.strides)])
        self.op, self.scale = op, scale
        self.length = body.count // self.count
        self.is_of_rows = body.order[-1] in axes
        # For the body's fewest axes: their sizes, and where each moves in this value.
        self.axes = fewest_axes(body, [layout.broadcast_strides(shape, strides, body.shape)])

    @property
    def body(self) -> Value:
        return self.sources()[0]


class Patchwork(Value):
    """A fill with windows written into it, as a concatenation or a slice's gradient is. None fills with anything."""

    def __init__(
        self,
        owner: Deferring,
        shape: Shape,
        strides: Shape,
        dtype: DType,
        fill: Scalar | None = None,
        patches: Sequence[tuple[Sequence[range], Value]] = (),
    ) -> None:
        """A window has a range for each axis in `order`, and its value is dense in that order."""
        super().__init__(owner, shape, strides, dtype, [Operand(patch, 0, patch.strides) for _, patch in patches])
        self.fill = fill
        self.windows = [window for window, _ in patches]

    def patches(self) -> list[tuple[Sequence[range], Value]]:
        return list(zip(self.windows, self.sources(), strict=True))


class Call(Value):
    """What `run` makes of a queue and some arrays in memory. It waits because a later op may do its work on the way.

    With `may_overwrite`, `run` is told by `in_place` whether the first array is of no use to anything else.
    """

    may_overwrite = False

    def __init__(
        self, owner: Deferring, shape: Shape, strides: Shape, dtype: DType, run: Run, arrays: Sequence[CudaArray]
    ) -> None:
        super().__init__(owner, shape, strides, dtype, [Operand(Stored(x), 0, x.strides) for x in arrays])
        self.run = run

    def arrays(self) -> list[CudaArray]:
        return [cast(CudaArray, source.array) for source in self.sources()]

    def make(self, queue: Queue) -> CudaArray:
        options = {"in_place": self._is_last_to_hold(self.sources()[0], queue)} if self.may_overwrite else {}
        return self.run(queue, *self.arrays(), **options)

    @staticmethod
    def _is_last_to_hold(stored: Value, queue: Queue) -> bool:
        """Lets go of the storage for a moment, but not of its memory, to see whether it dies."""
        x = cast(CudaArray, stored.array)
        if x.storage.stream is not queue or x.storage.readers:
            return False
        storage, memory, view = weakref.ref(x.storage), x.storage.memory, (x.pointer, x.shape, x.strides, x.dtype)
        del x, stored.array
        held = storage()
        stored.array = CudaArray(queue.backend, held or CudaStorage(memory, queue), *view)
        return held is None


class DeferredStorage(CudaStorage):
    """Gets its memory when something reaches for it. Until then it lacks the attributes that tell of memory."""

    address: int
    last_cast: tuple[object, weakref.ref[DeferredStorage]] | None = None  # what it was, and its result

    def __init__(self, value: Value) -> None:
        self.version = 0
        self.owner = value.owner
        self.value: Value | None = None
        self.stand_for(value)

    def stand_for(self, value: Value) -> None:
        if self.value is not None:
            self.value.storage = None
        self.value, value.storage = value, weakref.ref(self)

    def settle(self) -> None:
        if (value := self.value) is not None:
            self.owner.settle(value)

    def __getattr__(self, name: str) -> Any:
        if name not in ("address", "memory", "stream"):
            raise AttributeError(name)
        self.settle()
        return vars(self)[name]

    def before_write(self) -> None:
        self.settle()
        super().before_write()


class DeferredArray(CudaArray):
    __slots__ = ("_start",)

    storage: DeferredStorage

    def __init__(self, storage: DeferredStorage, start: int, shape: Shape, strides: Shape, dtype: DType) -> None:
        self.backend = cast(Any, storage.owner.backend)
        self.storage = storage
        self._start = start
        self.shape = shape
        self.strides = strides
        self.dtype = dtype

    @property
    def pointer(self) -> int:  # type: ignore[override]
        return self.storage.address + self._start * self.dtype.itemsize

    @property
    def offset(self) -> int:
        return self._start

    def view(self, shape: Shape, strides: Shape, offset: int = 0) -> DeferredArray:
        return DeferredArray(self.storage, self._start + offset, shape, strides, self.dtype)


def array_for(value: Value) -> DeferredArray:
    return DeferredArray(DeferredStorage(value), 0, value.shape, value.strides, value.dtype)
