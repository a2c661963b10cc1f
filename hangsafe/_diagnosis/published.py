"""What a job's one watcher tells all others. It is a stored format: add fields with defaults, and never change one."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from .decoding import decode
from .report import Report
from .sites import Site

VERSION = 1
MOST_INCIDENTS = 64
MAX_SUMMARY = 1000

_WORD = re.compile(r"[a-z0-9][a-z0-9-]{0,39}")


def word(text: str) -> str:
    """Ids, verdicts and causes become labels, links and class names, and another user may have written them."""
    return text if _WORD.fullmatch(text) else "unknown"


@dataclass
class Incident:
    id: str
    verdict: str
    cause: str
    state: str = "open"  # then "cleared" if the job went on, "superseded" by another incident, or "ended"
    summary: str = ""
    site: Site | None = None  # the first line to read
    pid: int = 0  # of the process at fault, if that is on this host
    ranks: list[int] = field(default_factory=list)  # those at fault
    waiters: list[int] = field(default_factory=list)  # their nodes, by which the next watcher knows this hang again
    waiting_since: float = 0.0  # by time.monotonic(), if their waits are recorded

    def __post_init__(self) -> None:
        self.id, self.verdict, self.cause, self.state = map(word, (self.id, self.verdict, self.cause, self.state))

    def take_words_from(self, report: Report) -> None:
        self.summary, self.site = report.summary[:MAX_SUMMARY], next(iter(report.cause.sites), None)
        self.ranks = report.cause.ranks
        self.pid = 0 if self.ranks or report.written_on else report.job.pid


@dataclass
class About:
    """Which job it is. Secrets have been masked."""

    id: str
    name: str
    pid: int = 0
    start_ticks: int = 0
    pid_namespace: int = 0
    command: list[str] = field(default_factory=list)
    directory: str = ""
    labels: dict[str, str] = field(default_factory=dict)  # what Slurm or Kubernetes knows it by


@dataclass
class Published:
    job: About
    stall_after: float
    incidents: list[Incident] = field(default_factory=list)
    has_root: bool = False  # the job's pid lives, whether it has a journal or not
    is_partial: bool = False  # from a reporter, which sees only its own process and that one's children
    version: int = VERSION

    def encoded(self) -> bytes:
        return json.dumps(self, default=vars).encode()

    @classmethod
    def decoded(cls, data: bytes) -> Published | None:
        try:
            found: Published = decode(cls, json.loads(data), "state")
        except (ValueError, RecursionError):
            return None
        found.job.id, found.incidents = word(found.job.id), found.incidents[-2 * MOST_INCIDENTS :]
        return found if found.version == VERSION else None
