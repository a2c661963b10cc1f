"""The schedule that `hangsafe explore` adds to a report. A stored format, with a version of its own."""

from __future__ import annotations

from dataclasses import dataclass, field

from .sites import Site

VERSION = 1


@dataclass
class Switch:
    """A departure from the default schedule, at the `visit`th time that `thread` comes to `site` in this way.

    A thread is "0" for the main one, and "0.2" for the second that it started.
    """

    thread: str
    site: Site | None  # None as the thread starts or ends.
    moment: str  # "line", "sync" (at a lock, queue or socket), "wait", "native" (in a blocking native call) or "end"
    visit: int
    to: str  # The thread that runs next.
    expired: str = ""  # The thread whose timeout or sleep ends first.
    text: str = ""


@dataclass
class Schedule:
    version: int
    command: list[str]
    directory: str
    seed: int  # Of the run that found it. It also seeds `random` and `numpy.random`.
    hash_seed: str
    switches: list[Switch]
    ending: str  # How the scheduler knew: "stuck", "endless" or "late".
    repetition_limit: int
    patience: float
    time_limit: float
    stall_after: float
    begins_at_test: bool = False
    checksums: dict[str, int] = field(default_factory=dict)  # Of the files that the report names.
    step_ns: int = 100  # The program's time that a line takes.

    @property
    def story(self) -> list[str]:
        return [switch.text for switch in self.switches]
