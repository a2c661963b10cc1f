"""What the CUDA recorder says of a process's streams, read back from the nodes in docs/internals/recorders.md."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .graph import Graph, Node
from .sites import Site
from .vocabulary import listed

# Names of waits.
BLOCKING_LAUNCH = "a blocking launch"
TEARDOWN = "destroy_process_group"

_MOST_NAMED = 4
_LONGEST_LISTED = 60  # letters of a kernel's name, where there are several
_MOST_LINES_IN_GRAPH = 2
_HOST_FUNCTION = "host function"
# By the names that the recorder gives to what is not a kernel.
_WORDS = {
    "": "a kernel, launched",
    "CUDA graph": "a CUDA graph, replayed",
    "cuStreamWaitValue": "a wait for a value in memory, queued",
    _HOST_FUNCTION: "a host function, queued",
}


class Launch(NamedTuple):
    name: str
    site: Site | None

    def __str__(self) -> str:
        what = _WORDS.get(self.name, f'kernel "{self.name}", launched')
        return f"{what} {self.where}" if self.where else what.rpartition(",")[0]

    def shortened(self) -> Launch:
        return self._replace(name=f"{self.name[:_LONGEST_LISTED]}…") if len(self.name) > _LONGEST_LISTED else self

    @property
    def where(self) -> str:
        if self.site is None:
            return ""
        return f"at {self.site}" if self.site.line else f"by {self.site.function} in {self.site}"


@dataclass
class Position:
    """Where a stream stands: `facts["position"]`. It is in one of the launches, or in one of that graph's kernels."""

    launches: list[Launch] = field(default_factory=list)
    captured: list[Launch] = field(default_factory=list)
    callback: Launch | None = None  # the next host function in its queue
    count: int = 0  # of the graph's kernels that differ, or else of the launches; only the first few are named

    def __str__(self) -> str:
        if len(self.launches) > 1:
            return f"in one of the launches between two markers: {self._some(self.launches)}"
        graph = f", which holds {self._some(self.captured)}" if self.captured else ""
        return f"in {self.launches[0]}{graph}"

    def _some(self, launches: list[Launch]) -> str:
        more = max(self.count, len(launches)) - _MOST_NAMED
        named = [each.shortened() if len(launches) > 1 else each for each in launches[:_MOST_NAMED]]
        return "; ".join([*map(str, named), *[f"and {more} more"] * (more > 0)])

    @property
    def sites(self) -> list[Site]:
        inside = {launch.site: None for launch in self.captured}
        is_few = len(inside) <= _MOST_LINES_IN_GRAPH and self.count <= len(self.captured)
        sites = [*(inside if is_few else ()), *(launch.site for launch in self.launches)]
        return [site for site in dict.fromkeys(sites) if site]

    @property
    def suspects(self) -> str:
        kernels = "kernel" if max(self.count, len(self.launches)) < 2 else "kernels"
        lines = listed([str(site) for site in self.sites if site.line])
        return f"the {kernels} launched at {lines}" if lines else f"the {kernels} named"


def describe_streams(graph: Graph) -> list[Node]:
    """Gives each stream that stands still its position, and the words and the line that follow from it."""
    positions: dict[Node, Position] = {}
    launches = (node for node in graph.nodes.values() if _is_launch(node))
    for node in sorted(launches, key=lambda node: node.id):
        for stream in graph.blockers(node):
            position = positions.setdefault(stream, Position(count=_count_of(stream)))
            site = node.data.get("site")
            launch = Launch(
                node.data.get("detail") or node.name, Site(*site) if site and site[0] != "<unknown>" else None
            )
            if node.kind == "queued":
                position.callback = launch
            else:
                (position.launches if node.kind == "launch" else position.captured).append(launch)
    for stream, position in positions.items():
        if position.launches:
            stream.facts.update(position=position, doing=f"is {position}")
            stream.seen_at = position.launches[0].site if len(position.launches) == 1 else None
    return [stream for stream, position in positions.items() if position.launches]


def _is_launch(node: Node) -> bool:
    return node.kind in ("launch", "captured") or (node.kind == "queued" and node.name == _HOST_FUNCTION)


def _count_of(stream: Node) -> int:
    words = stream.data.get("detail", "").split()
    return int(words[1]) if len(words) > 1 and words[1].isdecimal() else 0
