"""The report's data model. Its JSON form is a stored format: add fields with defaults, and never change one."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from .decoding import ReportError, decode
from .schedule import Schedule
from .sites import Site

VERSION = 1


@dataclass
class Cause:
    kind: str
    hint: str = ""
    sites: list[Site] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)  # those at fault


@dataclass
class Party:
    id: int  # the same wherever this party appears in one report
    kind: str
    name: str
    pid: int


@dataclass
class Link:
    """One line of the chain. Each of its parties waits for the next."""

    depth: int
    text: str
    site: Site | None = None
    parties: list[Party] = field(default_factory=list)
    at_fault: bool = False
    omitted: int = 0  # stands for this many lines that were left out
    leads_to: list[int] = field(default_factory=list)  # the parties on other lines that its last party waits for


@dataclass(frozen=True)
class Frame:
    function: str
    file: str
    line: int = 0
    native: bool = False


@dataclass
class Thread:
    pid: int
    tid: int
    name: str
    holds_gil: bool = False
    rank: int | None = None
    host: str = ""  # empty for the one that the report was written on


@dataclass
class Stack:
    """A stack, innermost frame first, and all the threads that have it."""

    threads: list[Thread]
    frames: list[Frame]


@dataclass
class Job:
    name: str = ""
    pid: int = 0  # of the process at fault
    main_pid: int = 0  # of the process that stands for the job, if that is another
    id: str = ""
    labels: dict[str, str] = field(default_factory=dict)  # what Slurm or Kubernetes knows it by


@dataclass
class Event:
    seconds_ago: float
    pid: int
    kind: str
    text: str = ""
    site: Site | None = None


@dataclass
class SavedFacts:
    version: int
    stall_after: float
    kill_after: float
    looks: str  # a list of `facts.Look`, as JSON, compressed by zlib and then in base64


@dataclass
class Report:
    verdict: str
    summary: str
    cause: Cause
    time: str = ""  # ISO 8601, with the UTC offset
    seconds: float = 0.0
    job: Job = field(default_factory=Job)
    chain: list[Link] = field(default_factory=list)
    threads: list[Stack] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # evidence that is missing, and why
    environment: dict[str, Any] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    schedule: Schedule | None = None  # under which `hangsafe explore` found it
    facts: SavedFacts | None = None
    id: str = ""  # the incident's
    written_on: str = ""  # if this is only word of a report that another host's watcher wrote, that host

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, data: object) -> Report:
        """Checks every field's type, since a report is a file that anyone may have edited. Ignores unknown fields."""
        if not isinstance(data, dict) or "version" not in data:
            raise ReportError('expected a JSON object with a "version"')
        if data["version"] != VERSION:
            raise ReportError(f"its version is {data['version']!r}, and this hangsafe reads version {VERSION}")
        return decode(cls, data, "report")
