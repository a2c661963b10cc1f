"""Which deferred values one kernel computes, and which of those it stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hangsafe._device import dtypes, layout
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.fusion.spaces import CASE, COLUMN, ROW, Access, Misfit, Refine, Space
from hangsafe._device.cuda.fusion.values import Map, Operand, Patchwork, Reduce, Value, fewest_axes
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Scalar
from hangsafe._device.layout import Shape

MOST_SUMS = 4  # down the columns, in one kernel
# Ops that cost less to repeat for each element that they are broadcast to than a launch of their own does.
_CHEAP = frozenset({"copy", "neg", "add", "sub", "mul"})


class Load(NamedTuple):
    dtype: DType
    base: int  # among the group's `inputs`
    access: Access


class Number(NamedTuple):
    dtype: DType
    value: Scalar
    spelling: str  # tells -0.0 from 0.0


class Apply(NamedTuple):
    dtype: DType
    op: str
    working: DType
    arguments: tuple[int, ...]


class AlongRow(NamedTuple):
    dtype: DType
    op: str
    argument: int
    scale: float


Instruction = Load | Number | Apply | AlongRow


class Output(NamedTuple):
    value: Value
    strides: Shape
    results: dict[int, int]  # by offset, for each case: the instruction that has it


class Cut(Exception):
    """This value has to be in memory first."""

    def __init__(self, value: Value) -> None:
        self.value = value


class Group:
    """One kernel's work. With `into`, the main value goes to that view, and nothing else changes."""

    def __init__(self, space: Space, root: Value, sums: Sequence[Reduce], into: CudaArray | None) -> None:
        self.space = space
        self.instructions: list[Instruction] = []
        self.inputs: list[CudaArray] = []
        self.outputs: list[Output] = []
        self.sums: list[Output] = []  # each result is still to be summed down the columns
        self._numbers: dict[tuple[type, Instruction], int] = {}
        self._bases: dict[object, int] = {}
        self._found: dict[Value, dict[Access, int]] = {}  # each after its operands
        self._has_row_reduction = self._is_summing = False
        self._cases = space.in_order()
        if isinstance(root, Reduce) and not root.is_of_rows:
            self._add_sum(root)
        else:
            self._add_root(root, into)
        for each in sums:
            self._add_sum(each)

    def _add_root(self, root: Value, into: CudaArray | None) -> None:
        accesses = places = self._cases
        if isinstance(root, Reduce):
            accesses = places = [self.space.through(each, root.axes) for each in self._cases]
        elif into is not None:
            places = [self.space.through(each, fewest_axes(root, [into.strides])) for each in self._cases]
        results = {place.offset: self._visit(root, each) for place, each in zip(places, accesses, strict=True)}
        self.outputs.append(Output(root, places[0].strides, results))

    def _add_sum(self, total: Reduce) -> None:
        self._is_summing = True
        try:
            places = [self.space.through(each, total.axes) for each in self._cases]
            roles, strides = self.space.roles, places[0].strides
            self.space.divide([at for at, stride in enumerate(strides) if not stride and roles[at] != CASE])
            if len({place.offset for place in places}) < len(places):
                raise Misfit
        except Misfit:
            raise Cut(total.body) from None
        results = {place.offset: self._visit(total.body, each) for place, each in zip(places, self._cases, strict=True)}
        self.sums.append(Output(total, strides, results))

    def _emit(self, instruction: Instruction) -> int:
        number = self._numbers.setdefault((type(instruction), instruction), len(self.instructions))
        if number == len(self.instructions):
            self.instructions.append(instruction)
        return number

    def _number(self, value: Scalar, dtype: DType) -> int:
        return self._emit(Number(dtype, value, repr(value)))

    def _visit(self, value: Value, access: Access) -> int:
        if (array := value.array) is not None:
            base = self._bases.setdefault(array.storage, len(self.inputs))
            if base == len(self.inputs):
                self.inputs.append(array)
            offset = access.offset + array.offset - self.inputs[base].offset
            return self._emit(Load(array.dtype, base, Access(offset, access.strides)))
        known = self._found.get(value, {}).get(access)
        if known is None:
            try:
                known = self._compute(value, access)
            except Misfit:
                raise Cut(value) from None
            self._found.setdefault(value, {})[access] = known
        return known

    def _compute(self, value: Value, access: Access) -> int:
        if isinstance(value, Reduce):
            return self._reduce(value, access)
        if isinstance(value, Patchwork):
            return self._patch(value, access)
        if not isinstance(value, Map):
            raise Misfit
        columns = self.space.dimensions(COLUMN)
        if value.op not in _CHEAP and access.strides[columns[-1]] and self._repeats(access):
            raise Misfit
        sizes, *all_strides = value.axes
        coordinates = self.space.coordinates(access, sizes)
        arguments = tuple(
            self._visit(each.source, self.space.access(coordinates, strides, each.offset))
            if isinstance(each, Operand)
            else self._number(each, value.working)
            for each, strides in zip(value.operands, all_strides, strict=True)
        )
        if value.op == "copy" and self.instructions[arguments[0]].dtype is value.dtype is value.working:
            return arguments[0]
        return self._emit(Apply(value.dtype, value.op, value.working, arguments))

    def _repeats(self, access: Access) -> bool:
        return any(not stride and role != CASE for stride, role in zip(access.strides, self.space.roles, strict=True))

    def _reduce(self, value: Reduce, access: Access) -> int:
        if not value.is_of_rows:
            raise Misfit
        self.space.divide_into_rows_of(value.length)
        roles, own = self.space.roles, self._cases[0].strides
        if any(bool(stride) != (role == ROW) for stride, role in zip(access.strides, roles, strict=True)):
            raise Misfit
        self._has_row_reduction = True
        strides = tuple(stride * value.length or own[at] for at, stride in enumerate(access.strides))
        argument = self._visit(value.body, Access(access.offset * value.length, strides))
        return self._emit(AlongRow(value.dtype, value.op, argument, value.scale))

    def _patch(self, value: Patchwork, access: Access) -> int:
        coordinates = self.space.coordinates(access, tuple(value.shape[axis] for axis in value.order) or (1,))
        for window, patch in reversed(value.patches()):
            try:
                inside = self.space.within(coordinates, window)
            except Refine:
                if self.space.is_divided and (self._has_row_reduction or not self._is_summing):
                    raise Misfit from None  # a row's reduction is not made to cross cases
                raise
            if inside is not None:
                return self._visit(patch, inside)
        working = dtypes.working(value.dtype)
        fill = self._number(0 if value.fill is None else value.fill, working)
        return self._emit(Apply(value.dtype, "copy", working, (fill,)))

    def shares_with(self, total: Reduce) -> bool:
        """Whether `total` reads anything large that this kernel reads or computes."""
        seen, stack = set(), [total.body]
        while stack:
            value = stack.pop()
            if value.array is not None:
                if value.array.storage in self._bases and math.prod(value.array.shape) > total.count:
                    return True
            elif value not in seen and not isinstance(value, Reduce):
                seen.add(value)
                stack += value.sources()
        return any(value in self._found and value.count > total.count for value in seen)

    def choose_outputs(self) -> None:
        """Adds the values that are wanted elsewhere, unless computing them again there would read no more."""
        stored = {output.value for output in (*self.outputs, *self.sums)}
        reads: dict[Value, dict[object, int]] = {}
        for value, results in self._found.items():
            if value in stored or not self._covers(value, list(results)):
                continue
            is_wanted = value.live_storage() is not None or any(
                user.array is None and user not in self._found and user not in stored for user in value.users
            )
            if isinstance(value, Reduce) or (
                is_wanted
                and sum(_bytes_read(value, stored, reads).values()) > 1.25 * value.count * value.dtype.itemsize
            ):
                stored.add(value)
                strides = next(iter(results)).strides
                self.outputs.append(Output(value, strides, {access.offset: each for access, each in results.items()}))

    def _covers(self, value: Value, accesses: list[Access]) -> bool:
        """Whether the kernel computes each of the value's elements just once."""
        space = self.space
        if len(self._cases) > 1:
            return value.count == math.prod(space.sizes) and set(accesses) == set(self._cases)
        walked = space.dimensions(ROW) if isinstance(value, Reduce) else range(len(space.sizes))
        sizes, strides = (tuple(each[at] for at in walked) for each in (space.sizes, accesses[0].strides))
        return len(accesses) == 1 and math.prod(sizes) == value.count and layout.is_dense(sizes, strides)


def _bytes_read(value: Value, stored: set[Value], known: dict[Value, dict[object, int]]) -> dict[object, int]:
    """By place in memory, if the value were computed again."""
    if value not in known:
        reads = known[value] = {}
        for each in value.operands:
            if not isinstance(each, Operand):
                continue
            source, array = each.source, each.source.array
            if array is None and source not in stored and not isinstance(source, Reduce):
                reads |= _bytes_read(source, stored, known)
            else:
                shape = source.shape if isinstance(value, Patchwork) else value.shape
                count = math.prod(size for size, stride in zip(shape, each.strides, strict=True) if stride)
                place = (source, each.offset) if array is None else (array.storage, array.offset + each.offset)
                reads[place] = count * source.dtype.itemsize
    return known[value]


def _fitted(space: Space, make: Callable[[Space], Group]) -> Group:
    while True:
        try:
            return make(space)
        except Refine as finer:
            space = finer.space


def group_for(root: Value, candidates: Sequence[Reduce], into: CudaArray | None = None) -> Group:
    """The kernel for `root`, which also does those of the sums down columns that come nearly free with it."""
    count = root.body.count if isinstance(root, Reduce) else root.count
    group = _fitted(Space.of(count), lambda space: Group(space, root, (), into))
    sums: list[Reduce] = []
    for each in candidates:
        if each is not root and each.body.count == count and len(group.sums) < MOST_SUMS and group.shares_with(each):
            sums.append(each)
            try:
                group = _fitted(group.space, lambda space: Group(space, root, sums, into))
            except Cut:
                sums.pop()
    group.choose_outputs()
    return group


def already_stored(root: Value) -> CudaArray | None:
    """The value's first element, if it only puts slices of one array together again, as a split's gradient may."""
    if isinstance(root, Reduce):
        return None
    group = _fitted(Space.of(root.count), lambda space: Group(space, root, (), None))
    terms: list[list[Load]] = []  # that each instruction is the sum of
    for each in group.instructions:
        if isinstance(each, Number) and each.value == 0:
            terms.append([])
        elif isinstance(each, Load) and each.dtype is root.dtype:
            terms.append([each])
        elif isinstance(each, Apply) and each.op in ("copy", "add") and each.dtype is root.dtype:
            terms.append([load for argument in each.arguments for load in terms[argument]][:2])
        else:
            return None
    _, strides, results = group.outputs[0]
    if any([load.access.strides for load in terms[number]] != [strides] for number in results.values()):
        return None
    (base, offset), *others = {(terms[each][0].base, terms[each][0].access.offset - at) for at, each in results.items()}
    return None if others else group.inputs[base].view((), (), offset)
