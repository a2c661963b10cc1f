"""The elements that a kernel walks, and where each value is for them.

A space is a list of dimensions that count through the memory of the kernel's main value. Whatever else the kernel reads
is at an offset plus a stride for each. A view that does not fit that form makes the space finer, until it does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hangsafe._device import layout
from hangsafe._device.layout import Shape

# What a dimension is. Threads share out the rows and the columns, and each does every case, in code of its own.
ROW, COLUMN, CASE = "row", "column", "case"
_MOST_CASES = 8


class Access(NamedTuple):
    offset: int
    strides: Shape  # for each dimension of the space


class Misfit(Exception):
    """No finer space would help."""


class Refine(Exception):
    """Begin again, in this space."""

    def __init__(self, space: Space) -> None:
        self.space = space


class Coordinate(NamedTuple):
    """A position along one axis of a value: `start`, plus a multiple of some of the space's dimensions."""

    start: int
    multiples: dict[int, int]
    last: int


class Space(NamedTuple):
    sizes: Shape  # outermost first
    roles: tuple[str, ...]
    is_divided: bool = False  # into rows and columns, by a reduction

    @classmethod
    def of(cls, count: int) -> Space:
        return cls((count,), (COLUMN,))

    def dimensions(self, role: str) -> list[int]:
        return [at for at, each in enumerate(self.roles) if each == role]

    def count_of(self, role: str) -> int:
        return math.prod(self.sizes[at] for at in self.dimensions(role))

    def in_order(self) -> list[Access]:
        """For each case, the access that counts through memory."""
        strides, offsets = layout.row_major(self.sizes), [0]
        for at in self.dimensions(CASE):
            offsets = [offset + case * strides[at] for offset in offsets for case in range(self.sizes[at])]
        moving = tuple(0 if self.roles[at] == CASE or self.sizes[at] == 1 else step for at, step in enumerate(strides))
        return [Access(offset, moving) for offset in offsets]

    def split(self, at: int, inner: int) -> Space:
        if self.sizes[at] % inner:
            raise Misfit
        sizes = (*self.sizes[:at], self.sizes[at] // inner, inner, *self.sizes[at + 1 :])
        return self._replace(sizes=sizes, roles=(*self.roles[: at + 1], *self.roles[at:]))

    def with_cases(self, at: int) -> Space:
        space = self._replace(roles=(*self.roles[:at], CASE, *self.roles[at + 1 :]))
        if self.roles[at] != COLUMN or COLUMN not in space.roles or space.count_of(CASE) > _MOST_CASES:
            raise Misfit
        return space

    def divide(self, rows: Sequence[int]) -> None:
        """Makes sure that these dimensions are the rows."""
        if list(rows) == self.dimensions(ROW) and self.is_divided:
            return
        roles = tuple(ROW if at in rows else role for at, role in enumerate(self.roles))
        if self.is_divided or any(self.roles[at] == CASE for at in rows) or COLUMN not in roles:
            raise Misfit
        raise Refine(Space(self.sizes, roles, True))

    def divide_into_rows_of(self, length: int) -> None:
        if CASE in self.roles:
            raise Misfit
        at = len(self.sizes)
        while length > 1:
            at -= 1
            if at < 0 or (length > self.sizes[at] and length % self.sizes[at]):
                raise Misfit
            if length < self.sizes[at]:
                raise Refine(self.split(at, length))
            length //= self.sizes[at]
        self.divide(range(at))

    def coordinates(self, access: Access, sizes: Shape) -> list[Coordinate]:
        """Where `access` is along each axis of dense memory with these sizes."""
        steps = layout.row_major(sizes)
        multiples: list[dict[int, int]] = [{} for _ in sizes]
        for at, stride in enumerate(access.strides):
            if stride and self.sizes[at] > 1:
                axis = next(axis for axis, step in enumerate(steps) if step <= stride)
                multiple, rest = divmod(stride, steps[axis])
                leaves_axis = multiple * (self.sizes[at] - 1) >= sizes[axis]
                if rest or (leaves_axis and sizes[axis] % multiple):
                    raise Misfit
                if leaves_axis:
                    raise Refine(self.split(at, sizes[axis] // multiple))
                multiples[axis][at] = multiple
        found = []
        for size, step, moves in zip(sizes, steps, multiples, strict=True):
            start = access.offset // step % size
            last = start + sum(multiple * (self.sizes[at] - 1) for at, multiple in moves.items())
            if last >= size:
                raise Misfit
            found.append(Coordinate(start, moves, last))
        return found

    def access(self, coordinates: Sequence[Coordinate], strides: Shape, offset: int = 0) -> Access:
        moving = [0] * len(self.sizes)
        for coordinate, stride in zip(coordinates, strides, strict=True):
            offset += coordinate.start * stride
            for at, multiple in coordinate.multiples.items():
                moving[at] = multiple * stride
        return Access(offset, tuple(moving))

    def through(self, access: Access, axes: Sequence[Shape], offset: int = 0) -> Access:
        """`axes` are the sizes of the dense memory that `access` is to, and the strides to move by instead."""
        return self.access(self.coordinates(access, axes[0]), axes[1], offset)

    def within(self, coordinates: Sequence[Coordinate], window: Sequence[range]) -> Access | None:
        """The access to the window's own dense elements, or None if all of the coordinates lie outside it."""
        pairs = list(zip(coordinates, window, strict=True))
        if any(_misses(coordinate, span) for coordinate, span in pairs):
            return None
        inside = []
        for (start, multiples, last), span in pairs:
            if start not in span or last not in span or any(multiple % span.step for multiple in multiples.values()):
                raise Refine(self._parted(start, multiples, last, span))
            steps = {at: multiple // span.step for at, multiple in multiples.items()}
            inside.append(Coordinate(span.index(start), steps, span.index(last)))
        return self.access(inside, layout.row_major(tuple(map(len, window))))

    def _parted(self, start: int, multiples: dict[int, int], last: int, span: range) -> Space:
        """Makes a case of each side of the span's edges."""
        for at, multiple in multiples.items():
            if multiple % span.step:
                period = span.step // math.gcd(multiple, span.step)
                return self.with_cases(at) if self.sizes[at] <= period else self.split(at, period).with_cases(at + 1)
        at = max(multiples, key=multiples.__getitem__)
        edges = [(edge - start) // multiples[at] for edge in (span.start, span[-1] + span.step) if start < edge <= last]
        part = math.gcd(self.sizes[at], *edges)
        return (self.split(at, part) if 1 < part < self.sizes[at] else self).with_cases(at)


def _misses(coordinate: Coordinate, span: range) -> bool:
    start, multiples, last = coordinate
    if last < span.start or start > span[-1]:
        return True
    return (start - span.start) % span.step != 0 and not any(multiple % span.step for multiple in multiples.values())
