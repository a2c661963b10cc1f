"""Lays out a report's chain as a graph: waiters at the top, and each party above what it waits for."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise

from hangsafe._diagnosis.report import Link, Party

MAX_BOXES = 60
WIDTH, HEIGHT = 230, 50
_ACROSS, _DOWN, _MARGIN = 30, 30, 8
_BEND = 22
_MAX_CHARACTERS = 26


@dataclass(eq=False)
class Box:
    party: Party
    place: str = ""
    at_fault: bool = False
    row: int = -1
    x: int = 0
    y: int = 0
    targets: dict[Box, bool] = field(default_factory=dict)  # and whether parties between the two were left out

    @property
    def title(self) -> str:
        return _cut(self.party.name or f"unnamed {self.party.kind}", _MAX_CHARACTERS - 2)

    @property
    def subtitle(self) -> str:
        """The kind gives way to the place, and the file's name to its line number."""
        room = _MAX_CHARACTERS + 6
        whole = " · ".join(filter(None, [self.party.kind, self.place]))
        if len(whole) <= room or not self.place:
            return _cut(whole, room)
        return self.place if len(self.place) <= room else f"{self.place[: room - 13]}…{self.place[-12:]}"


@dataclass
class Arrow:
    path: str
    in_cycle: bool
    skips: bool


@dataclass
class Drawing:
    boxes: list[Box]
    arrows: list[Arrow]
    width: int
    height: int
    box_width: int = WIDTH
    box_height: int = HEIGHT


def draw(chain: list[Link]) -> Drawing:
    boxes = _boxes(chain)
    rows = _rows(boxes)
    widest = max(map(len, rows), default=0)
    for number, row in enumerate(rows):
        for column, box in enumerate(row):
            box.x = _MARGIN + (2 * column + widest - len(row)) * (WIDTH + _ACROSS) // 2
            box.y = _MARGIN + number * (HEIGHT + _DOWN)

    right = _MARGIN + widest * (WIDTH + _ACROSS) - _ACROSS
    reach = {box: _reach(box) for box in boxes}
    arrows = []
    for box in boxes:
        for target, skips in box.targets.items():
            if target.row == box.row + 1:
                path = f"M{box.x + WIDTH // 2} {box.y + HEIGHT} L{target.x + WIDTH // 2} {target.y - 2}"
            else:
                right += _BEND
                path = _way_round(box, target, right, len(rows[box.row]) > 1, len(rows[target.row]) > 1)
            in_cycle = box in reach[target]
            box.at_fault |= in_cycle
            arrows.append(Arrow(path, in_cycle, skips))
    return Drawing(boxes, arrows, right + _MARGIN, len(rows) * (HEIGHT + _DOWN) + _MARGIN)


def _way_round(box: Box, target: Box, lane: int, leaves_below: bool, enters_below: bool) -> str:
    """Up a lane at the right. In a row with neighbours, it goes underneath them."""

    def end(each: Box, below: bool, shift: int) -> list[str]:
        if below:
            x, y = each.x + WIDTH - 24 + shift, each.y + HEIGHT
            return [f"{x} {y + 2}", f"{x} {y + 16 - shift // 2}", f"{lane} {y + 16 - shift // 2}"]
        y = each.y + HEIGHT // 2 + shift
        return [f"{each.x + WIDTH + 2} {y}", f"{lane} {y}"]

    return "M" + " L".join([*end(box, leaves_below, 8), *reversed(end(target, enters_below, -8))])


def _boxes(chain: list[Link]) -> list[Box]:
    boxes: dict[int, Box] = {}
    above: list[tuple[int, Box]] = []  # the depth and last party of each line that leads to this one
    skipped = False
    for link in chain:
        for party in link.parties:
            if len(boxes) < MAX_BOXES:
                boxes.setdefault(party.id, Box(party))
        line = [boxes[party.id] for party in link.parties if party.id in boxes]
        if not line:
            skipped = True
            continue
        while above and above[-1][0] >= link.depth:
            above.pop()
        if above and above[-1][1] is not line[0]:
            above[-1][1].targets.setdefault(line[0], skipped)
        for box, target in pairwise(line):
            box.targets[target] = False
        # A var has no line of its own, and the chain shows its op's.
        quoted = line[1] if line[0].party.kind == "var" and len(line) > 1 else line[0]
        quoted.place = quoted.place or str(link.site or "")
        quoted.at_fault |= link.at_fault
        above.append((link.depth, line[-1]))
        skipped = False
    for link in chain:
        if link.parties and (last := boxes.get(link.parties[-1].id)):
            last.targets.update((boxes[target], False) for target in link.leads_to if target in boxes)
    return list(boxes.values())


def _rows(boxes: list[Box]) -> list[list[Box]]:
    """The first waiter's story runs down from the top. One that joins it later sits just above where it joins."""
    rows: dict[int, list[Box]] = {}
    for start in boxes:
        if start.row >= 0:
            continue
        start.row = max(min((target.row for target in start.targets if target.row >= 0), default=0) - 1, 0)
        queue = [start]
        for box in queue:
            rows.setdefault(box.row, []).append(box)
            for target in box.targets:
                if target.row < 0:
                    target.row = box.row + 1
                    queue.append(target)
    return [rows[number] for number in sorted(rows)]


def _reach(start: Box) -> list[Box]:
    found = [start]
    for box in found:
        found += [target for target in box.targets if target not in found]
    return found


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 1] + "…"
