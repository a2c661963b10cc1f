"""Writing a group's kernel.

Sizes, strides and most numbers are parameters, so that one kernel serves every layer that has the same ops. A thread
has K packs of V neighbouring columns. LANES threads side by side share a row, and a block has TIERS of those.
"""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from hangsafe._device import dtypes, layout
from hangsafe._device.cuda.elementwise import ALIGNMENT, kernel_op
from hangsafe._device.cuda.fusion.grouping import AlongRow, Apply, Group, Load, Number, Output
from hangsafe._device.cuda.fusion.spaces import CASE, COLUMN, ROW
from hangsafe._device.cuda.fusion.values import Reduce
from hangsafe._device.cuda.kernel import THREADS, blocks_for
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Scalar
from hangsafe._device.layout import Shape

_MOST_LANES = 512
LONGEST_ROW = 32 * _MOST_LANES  # a row stays in registers
_MOST_NARROW_INDEX = 2**31 - 2**24
_LITERALS = frozenset({"0", "1", "2", "3", "-1", "0.0", "1.0", "2.0", "3.0", "-1.0", "0.5"})  # these simplify their op
_MERGES = {"sum": "op_add", "max": "op_maximum", "min": "op_minimum"}


class Tiling(NamedTuple):
    width: int  # V
    packs: int  # K
    lanes: int
    tiers: int
    threads: int
    tiles: int  # blocks across the columns
    slabs: int  # blocks down the rows, if none did more than one turn


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _tiling(group: Group, along_rows: bool) -> Tiling:
    space = group.space
    rows, columns, last = space.count_of(ROW), space.count_of(COLUMN), space.dimensions(COLUMN)[-1]
    walked = [at for at, role in enumerate(space.roles) if role != CASE]
    moved = [(each.dtype, each.access.strides) for each in group.instructions if isinstance(each, Load)]
    moved += [(output.value.dtype, output.strides) for output in group.outputs]
    widest = max((dtype.itemsize for dtype, strides in moved if all(strides[at] for at in walked)), default=4)
    width = math.gcd(space.sizes[last], min(ALIGNMENT // widest, 8))
    across, packs = columns // width, min(8 // width, 4) if CASE not in space.roles else 1
    if along_rows:
        packs = min(packs, blocks_for(across, 8))
        while across > packs * _MOST_LANES:
            packs *= 2
        lanes = blocks_for(across, packs)
        lanes = _power_of_two(lanes) if lanes < 32 else 32 * blocks_for(lanes, 32)
        tiers = max(THREADS // lanes, 1)
        return Tiling(width, packs, lanes, tiers, lanes * tiers, 1, blocks_for(rows, tiers))
    if group.sums:
        packs, most = 1, max(32, THREADS // _power_of_two(blocks_for(rows, 8)))
        lanes = blocks_for(across, blocks_for(across, most))
    else:
        packs, lanes = max(packs, 2) if CASE not in space.roles else 1, THREADS
    tiers = THREADS // lanes
    return Tiling(width, packs, lanes, tiers, THREADS, blocks_for(across, lanes * packs), blocks_for(rows, tiers))


class Source:
    """The kernel's `text`, and the `words` that are its last parameter.

    The others are the group's inputs, each rounded down to ALIGNMENT, its outputs, and its sums. With `is_sliced`, each
    row of blocks leaves a float32 share of each sum, one after another, for `finish_sums` to add up.
    """

    def __init__(self, group: Group, shifts: Sequence[int], multiprocessors: int) -> None:
        """`shifts` say by how many elements each input, and then the first output, is past an aligned address."""
        self._group, self._space, self._shifts = group, group.space, shifts
        self._along_rows = any(isinstance(each, AlongRow) for each in group.instructions)
        self.tiling = tiling = _tiling(group, self._along_rows)
        self.is_sliced = bool(group.sums) and tiling.slabs > 1 and tiling.tiles < 2 * multiprocessors
        self._last = self._space.dimensions(COLUMN)[-1]
        self._words: list[bytes] = []
        self._lines: list[str] = []
        self._places: dict[tuple[Shape, bool], str] = {}
        self._packs: dict[object, str] = {}
        self._spelt: dict[int, str] = {}  # for each instruction: its value for the thread's element i
        self._varying: set[int] = set()  # those that differ along a row
        reaches = [math.prod(self._space.sizes)]
        reaches += [layout.extent(self._space.sizes, each.access.strides) for each in self._loads().values()]
        reaches += [layout.extent(self._space.sizes, output.strides) for output in group.outputs]
        self._is_wide = max(reaches) > _MOST_NARROW_INDEX
        self.text = self._kernel()
        self.words = b"".join(self._words)

    def _loads(self) -> dict[int, Load]:
        return {number: each for number, each in enumerate(self._group.instructions) if isinstance(each, Load)}

    def _word(self, data: bytes) -> str:
        self._words.append(data.ljust(8, b"\0"))
        return f"words.of[{len(self._words) - 1}]"

    def _index(self, number: int) -> str:
        return f"{self._word(struct.pack('q', number))}.{'wide' if self._is_wide else 'narrow'}"

    def _constant(self, value: Scalar, dtype: DType) -> str:
        if repr(value) in _LITERALS:
            return f"{dtype.name}({value})"
        if dtype is dtypes.float32:
            return f"{self._word(bytes(ctypes.c_float(value)))}.single"
        if dtype is dtypes.float64:
            return f"{self._word(struct.pack('d', value))}.real"
        number = bool(value) if dtype is dtypes.bool_ else int(value)
        return f"{dtype.name}({self._word(struct.pack('q', number))}.integer)"

    def _quotient(self, index: str, divisor: int) -> str:
        if self._is_wide:
            return f"{index} / {self._index(divisor)}"
        shift = (divisor - 1).bit_length()
        magic = ((1 << shift) - divisor << 32) // divisor + 1
        return f"quotient({index}, {self._word(struct.pack('2I', magic, shift))})"

    def _terms(self, index: str, role: str, strides: Shape) -> list[str]:
        """A dimension that carries on where the one inside it ends adds no term, and so costs no division."""
        terms, inside, end = [], 1, 0
        for at in reversed(self._space.dimensions(role)):
            if (jump := strides[at] - end) != 0:
                position = index if inside == 1 else self._quotient(index, inside)
                terms.append(position if jump == 1 else f"{position} * {self._index(jump)}")
            inside, end = inside * self._space.sizes[at], strides[at] * self._space.sizes[at]
        return terms

    def _place(self, strides: Shape, varies: bool) -> str:
        if (strides, varies) not in self._places:
            name = f"at{len(self._places)}"
            terms = self._terms("row", ROW, strides) + self._terms("column[k]", COLUMN, strides)
            total = " + ".join(terms) or "0"
            self._lines.append(f"I {name}[K]; PACKS {name}[k] = {total};" if varies else f"I {name} = {total};")
            self._places[strides, varies] = f"{name}[k]" if varies else name
        return self._places[strides, varies]

    def _address(self, pointer: str, strides: Shape, offset: int) -> str:
        start = f" + {self._word(struct.pack('q', offset))}.integer" if offset else ""
        return f"{pointer}{start} + {self._place(strides, self._varies(strides))}"

    def _varies(self, strides: Shape) -> bool:
        return any(strides[at] for at in self._space.dimensions(COLUMN))

    def _fits_packs(self, dtype: DType, strides: Shape, offset: int) -> bool:
        """Whether a pack, with the elements that its stride skips, can be moved at once."""
        step = strides[self._last]
        unit = min(self.tiling.width * step, ALIGNMENT // dtype.itemsize)
        others = (offset - offset % max(step, 1), *strides[: self._last], *strides[self._last + 1 :])
        is_near = step in (1, 2, 4) and step * dtype.itemsize <= ALIGNMENT
        return self.tiling.width > 1 and is_near and not any(each % unit for each in others)

    def _load(self, number: int, load: Load) -> None:
        kind, pointer, (offset, strides) = load.dtype.name, f"in{load.base}", load.access
        offset, step, name = offset + self._shifts[load.base], strides[self._last], f"v{number}"
        if not self._varies(strides):
            line, element = f"{kind} {name} = *({self._address(pointer, strides, offset)});", name
        elif not step:
            line = f"{kind} {name}[K]; PACKS {name}[k] = *({self._address(pointer, strides, offset)});"
            element = f"{name}[i / V]"
        elif self._fits_packs(load.dtype, strides, offset):
            key, line = (pointer, strides, offset - offset % step), ""
            if self._packs.setdefault(key, name) == name:
                line = f"Pack<{kind}, V * {step}> {name}[K]; PACKS {name}[k] = load<V * {step}>({self._address(*key)});"
            element = f"{self._packs[key]}[i / V][i % V * {step} + {offset % step}]"
        else:
            address = self._address(pointer, strides, offset)
            line = f"{kind} {name}[E]; PACKS WIDTH {name}[k * V + j] = ({address})[j * {self._index(step)}];"
            element = f"{name}[i]"
        self._lines.append(line)
        self._spelt[number] = f"widen({element})"
        if self._varies(strides):
            self._varying.add(number)

    def _apply(self, number: int, apply: Apply) -> None:
        working, kind, name = apply.working.name, dtypes.working(apply.dtype).name, f"v{number}"
        arguments = [f"convert<{working}>({self._spelt[each]})" for each in apply.arguments]
        arguments += [f"{working}(0)"] * (3 - len(arguments))
        value = f"rounded<{apply.dtype.name}>(op_{kernel_op(apply.op, apply.dtype)}::apply({', '.join(arguments)}))"
        if self._varying.isdisjoint(apply.arguments):
            self._lines.append(f"{kind} {name} = {value};")
            self._spelt[number] = name
        else:
            self._lines.append(f"{kind} {name}[E]; EACH {name}[i] = {value};")
            self._spelt[number] = f"{name}[i]"
            self._varying.add(number)

    def _along_row(self, number: int, along: AlongRow) -> None:
        working, element, merge = self._group.instructions[along.argument].dtype, f"r{number}[i]", _MERGES[along.op]
        value = self._spelt[along.argument]
        # A column past the end repeats the first, which harms only a sum.
        value = f"within[i / V] ? {value} : 0" if along.op == "sum" else value
        scale = self._constant(along.scale, working)
        total = f"op_mul::apply(along_row<{merge}, LANES, TIERS>(r{number}), {scale}, {working.name}(0))"
        self._lines.append(f"{working.name} r{number}[E]; EACH {element} = {value};")
        self._lines.append(f"auto v{number} = rounded<{along.dtype.name}>({total});")
        self._spelt[number] = f"v{number}"

    def _store(self, pointer: str, dtype: DType, strides: Shape, values: dict[int, str], condition: str) -> None:
        kind, step = dtype.name, strides[self._last]
        done: set[int] = set()
        for offset, value in sorted(values.items()):
            together = range(offset, offset + step)
            if not self._varies(strides):
                address = self._address(pointer, strides, offset)
                line = f"if ({condition} && lane == 0) *({address}) = narrow<{kind}>({value});"
            elif offset in done:
                continue
            elif (
                self._fits_packs(dtype, strides, offset) and not offset % step and all(at in values for at in together)
            ):
                done.update(together)
                parts = "".join(f" pack[j * {step} + {at - offset}] = narrow<{kind}>({values[at]});" for at in together)
                line = (
                    f"PACKS if ({condition} && within[k]) {{ Pack<{kind}, V * {step}> pack; "
                    f"WIDTH {{ int i = k * V + j;{parts} }} store({self._address(pointer, strides, offset)}, pack); }}"
                )
            else:
                element = f"({self._address(pointer, strides, offset)})[j * {self._index(step)}]"
                line = (
                    f"PACKS if ({condition} && within[k]) "
                    f"WIDTH {{ int i = k * V + j; {element} = narrow<{kind}>({value}); }}"
                )
            self._lines.append(line)

    def _sum_type(self, total: Output) -> DType:
        return dtypes.float32 if self.is_sliced else total.value.dtype

    def _turn(self) -> list[str]:
        """What a thread does for one row."""
        group, self._lines = self._group, []
        # What comes from far away is asked for first, since no load can move up past a reduction's barrier.
        for number, load in self._loads().items():
            if all(load.access.strides[at] for at in self._space.dimensions(ROW)):
                self._load(number, load)
        for number, each in enumerate(group.instructions):
            if isinstance(each, Number):
                self._spelt[number] = self._constant(each.value, each.dtype)
            elif isinstance(each, Apply):
                self._apply(number, each)
            elif isinstance(each, AlongRow):
                self._along_row(number, each)
            elif number not in self._spelt:
                self._load(number, each)
        for at, output in enumerate(group.outputs):
            shift = 0 if at else self._shifts[-1]
            values = {offset + shift: self._spelt[number] for offset, number in output.results.items()}
            self._store(f"out{at}", output.value.dtype, output.strides, values, "present")
        for at, total in enumerate(group.sums):
            for case, number in enumerate(total.results.values()):
                self._lines.append(f"if (present) EACH total{at}_{case}[i] += {self._spelt[number]};")
        return self._lines

    def _ending(self) -> list[str]:
        self._lines, self._places = [], {}
        for at, total in enumerate(self._group.sums):
            assert isinstance(total.value, Reduce)
            dtype, values, pointer = self._sum_type(total), {}, f"sum{at}"
            scale = self._constant(1 if self.is_sliced else total.value.scale, dtypes.float32)
            for case, offset in enumerate(total.results):
                if self.tiling.tiers > 1 or not self._along_rows:
                    self._lines.append(f"down_columns<THREADS>(total{at}_{case}, tier, LANES, TIERS);")
                values[offset] = f"rounded<{dtype.name}>(total{at}_{case}[i] * {scale})"
            if self.is_sliced:
                pointer += f" + blockIdx.y * {self._index(total.value.count)}"
            self._store(pointer, dtype, total.strides, values, "tier == 0")
        return self._lines

    def _kernel(self) -> str:
        group, tiling = self._group, self.tiling
        rows, columns = self._index(self._space.count_of(ROW)), self._index(self._space.count_of(COLUMN))
        if group.sums and not self._along_rows:
            block = f"const int LANES = {self._index(tiling.lanes)}, TIERS = {self._index(tiling.tiers)};"
        else:
            block = f"constexpr int LANES = {tiling.lanes}, TIERS = {tiling.tiers};"
        totals = [
            f"float total{at}_{case}[E] = {{}};"
            for at, each in enumerate(group.sums)
            for case in range(len(each.results))
        ]
        loop = "{"
        if self._space.is_divided:
            loop = f"for (I first = blockIdx.y * TIERS; first < {rows}; first += gridDim.y * TIERS) {{"
        body = [
            f"using I = {'uint64' if self._is_wide else 'unsigned'};",
            f"constexpr int THREADS = {tiling.threads}, V = {tiling.width}, K = {tiling.packs}, E = V * K;",
            block,
            "const int lane = threadIdx.x % LANES, tier = threadIdx.x / LANES;",
            "I column[K]; bool within[K];",
            "PACKS column[k] = ((I(blockIdx.x) * K + k) * LANES + lane) * V;",
            f"PACKS within[k] = column[k] < {columns}, column[k] = within[k] ? column[k] : 0;",
            *totals,
            "begin(mark);",
            "const I first = 0;" if loop == "{" else "" if group.outputs else '_Pragma("unroll 4")',
            loop,
            f"  const bool present = tier < TIERS && first + tier < {rows};",
            "  const I row = present ? first + tier : 0;",
            *(f"  {line}" for line in self._turn() if line),
            "}",
            *self._ending(),
        ]
        parameters = [f"const {array.dtype.name}* in{at}" for at, array in enumerate(group.inputs)]
        parameters += [f"{output.value.dtype.name}* out{at}" for at, output in enumerate(group.outputs)]
        parameters += [f"{self._sum_type(total).name}* sum{at}" for at, total in enumerate(group.sums)]
        return (
            '#include "fused.cuh"\n\ntemplate <int = 0>\n'
            f"__global__ void __launch_bounds__({tiling.threads})\n"
            f"    fused(Mark mark, {', '.join(parameters)}, Words<{len(self._words)}> words) {{\n"
            + "".join(f"  {line}\n" for line in body if line)
            + "}\n"
        )
