"""Sources of edges. Each has a module here and a place in SOURCES, and all of them feed one graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from hangsafe._diagnosis.graph import Graph
from hangsafe_watchdog.evidence.jobs import Job
from hangsafe_watchdog.evidence.journals import Journals

from .agent import AgentWaits
from .loaders import LoaderWorkers
from .observed import ObservedWaits
from .ranks import Ranks, RanksCompleted
from .recorded import RecordedWaits


class Source(Protocol):
    """Made once for each job, so it may remember what it saw on earlier looks."""

    def oldest_wait(self) -> float:
        """Seconds, by a cheap check. While no source sees an old wait, no graph is built."""

    def add_to(self, graph: Graph) -> None:
        """Add nodes, or edit those of earlier sources. A node that rests on sampled evidence is not `provable`."""


# In order: outside evidence fills in the threads that the others lead to.
SOURCES: list[Callable[[Job, Journals], Source]] = [
    RecordedWaits,
    Ranks,
    AgentWaits,
    LoaderWorkers,
    ObservedWaits,
    RanksCompleted,
]
