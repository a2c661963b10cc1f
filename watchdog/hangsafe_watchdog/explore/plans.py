"""What goes into one run, and what comes out."""

from __future__ import annotations

import dataclasses
import json
import marshal
import os
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hangsafe._diagnosis.schedule import Switch
from hangsafe._diagnosis.sites import Site
from hangsafe._explore import BOOT, FOLDER_VARIABLE

# How a priority schedule's changes are shared among the sorts of point, and how often each way is drawn.
_SHARES = {(0.7, 0.3, 0, 0): 3, (0.4, 0.2, 0.4, 0): 3, (0, 0, 1, 0): 3, (0.3, 0.7, 0, 0): 1, (0.2, 0.1, 0.2, 0.5): 1}
_MOST_WALK_SWITCHES, _MOST_WALK_SITES = 300, 15
_BY_SITE = 2
_OUTPUT_BYTES = 3000


@dataclass(frozen=True)
class Program:
    command: list[str]
    directory: str
    hash_seed: str = field(default_factory=lambda: os.environ.get("PYTHONHASHSEED", "").replace("random", "") or "0")
    begins_at_test: bool = False  # pytest's plugin begins the run. Otherwise the interpreter's start does.

    def prepare(self, folder: Path, **setup: Any) -> dict[str, str]:
        """Writes what hangsafe/_explore/start.py reads, and gives the environment that leads it there."""
        setup = {"socket": None, "streams": {}, "begins_at_test": self.begins_at_test, **setup}
        (folder / "setup").write_bytes(marshal.dumps(setup))
        variables = _UNLESS_SET | {name: text for name, text in os.environ.items() if name not in _NOT_PASSED_ON}
        path = os.pathsep.join(filter(None, [BOOT, variables.get("PYTHONPATH")]))
        variables |= {FOLDER_VARIABLE: str(folder), "PYTHONPATH": path, "PYTHONHASHSEED": self.hash_seed}
        return variables | ({"PYTEST_DEBUG_TEMPROOT": str(folder)} if self.begins_at_test else {})


# Idle OpenMP and OpenBLAS threads spin, which takes the cores from other runs and looks like work to the scheduler.
_UNLESS_SET = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
_NOT_PASSED_ON = ("HANGSAFE_WATCH", "HANGSAFE_LISTEN", "HANGSAFE_ON_REPORT", "HANGSAFE_RESTARTS", "PYTEST_CURRENT_TEST")


@dataclass(frozen=True)
class Plan:
    """csrc/explore/scheduler.h says what the limits mean."""

    seed: int = 0
    strategy: dict[str, Any] | None = None
    switches: list[Switch] = field(default_factory=list)
    near_files: list[str] = field(default_factory=list)
    repetition_limit: int = 10_000_000
    patience: float = 3.0
    time_limit: float = 0.0
    step_ns: int = 100
    leap_limit: int = 0
    surveys: bool = False
    lets_go: bool = False

    def write(self, folder: Path) -> None:
        switches = [(*key_of(each), each.to, each.expired) for each in self.switches]
        values = {**vars(self), "switches": switches, "record_path": os.fsencode(folder / "record")}
        (folder / "record").unlink(missing_ok=True)
        (folder / "plan").write_bytes(marshal.dumps(values))

    def following(self, switches: list[Switch]) -> Plan:
        return dataclasses.replace(self, strategy=None, switches=switches)


def key_of(switch: Switch) -> tuple[str, bytes, int, str, int]:
    file, line = (switch.site.file, switch.site.line) if switch.site else ("", 0)
    return switch.thread, os.fsencode(file), line, switch.moment, switch.visit


@dataclass
class Run:
    """csrc/explore/record.cpp writes most of this."""

    end: str = "crashed"  # Or "finished"; or "stuck", "endless" or "late", at which the scheduler gave up.
    could_wake: list[str] = field(default_factory=list)
    outsiders: list[str] = field(default_factory=list)
    error: str = ""
    forced_ms: int = 0
    longest_repetition: int = 0
    step_ns: int = Plan.step_ns
    points: list[list[list[int]]] = field(default_factory=lambda: [[[0] * 4] * 3])  # Tables of spreads by sorts.
    sync_files: list[str] = field(default_factory=list)
    names: list[tuple[str, str]] = field(default_factory=list)
    switches: list[dict[str, Any]] = field(default_factory=list)
    exit_code: int | None = None
    seconds: float = 0.0
    output: str = ""  # The end of it, if the run failed.

    @classmethod
    def read(cls, folder: Path) -> Run | None:
        try:
            return cls(**json.loads(os.fsdecode((folder / "record").read_bytes())))
        except FileNotFoundError:
            return None

    @property
    def gave_up(self) -> bool:
        return self.end in ("stuck", "endless", "late")

    @property
    def is_certain(self) -> bool:
        """Every thread waits with no timeout, and nothing else is there that could wake one."""
        return self.end == "stuck" and not self.could_wake

    @property
    def failure(self) -> str:
        if self.error:
            return f"raised {self.error}"
        if self.exit_code and self.exit_code < 0:
            return f"died of signal {-self.exit_code}"
        return f"exited with {self.exit_code}" if self.exit_code else ""

    def made(self) -> list[Switch]:
        return [
            Switch(each["thread"], site_in(each["site"]), each["moment"], each["visit"], each["to"], each["expired"])
            for each in self.switches
        ]


def site_in(place: list[Any] | None) -> Site | None:
    return Site(*place) if place else None


def end_of_output(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _OUTPUT_BYTES, 0))
        return file.read().decode(errors="replace").strip()


def draw_strategy(seed: int, usual: Run) -> dict[str, Any]:
    """It depends on nothing but the seed and the default schedule's run, so that a seed names a schedule.

    Chances are for each sort of point: uses of locks and queues, nested locks, lines near those, and other lines.
    csrc/explore/strategy.h has the spreads.
    """
    draw = random.Random(seed)
    by_priority, spread = draw.random() < 0.75, draw.randrange(3)
    # Either table, since threads that end early under the default schedule may last under this one.
    counts = [max(count, 2) for count in draw.choice(usual.points)[spread]]
    if by_priority:
        changes = draw.choice([1, 1, 2, 2, 3, 4, 6])
        shares = draw.choices(list(_SHARES), weights=list(_SHARES.values()))[0]
        chances = [min(changes * share / count, 0.6) for share, count in zip(shares, counts, strict=True)]
        expiry_chance = draw.choice([0, 0.5, 0.9])
    else:
        at_sync = draw.choice([0.5, 0.2, 0.05])
        wanted = [at_sync, at_sync, draw.choice([0, 0.03, 0.1, 0.4]), draw.choice([0, 0, 0.01])]
        most = _MOST_WALK_SWITCHES if spread < _BY_SITE else _MOST_WALK_SITES
        chances = [min(chance, most / count) for chance, count in zip(wanted, counts, strict=True)]
        expiry_chance = draw.choice([0, 0.02, 0.1, 0.3])
    return {
        "seed": draw.getrandbits(63),
        "by_priority": by_priority,
        "chances": chances,
        "spread": spread,
        "expiry_chance": expiry_chance,
        "haste_chance": draw.choice([0, 0.5, 1]),
    }
