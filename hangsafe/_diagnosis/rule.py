"""The shape of a cause, and the tests and phrases that causes share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hangsafe import _native

from .graph import Node
from .hang import Hang
from .report import Link
from .sites import Site
from .vocabulary import label

ROOT = "The root blocker is {root}{at}, which {doing}."
STALL = ROOT[:-1] + "; no progress was seen, though a poll that would have ended looks the same."
CYCLE = "The waits form a cycle: {cycle}."
NOBODY_LISTENS = "It tries to connect to {address}, which is on this host, and nobody listens there."
START_THE_LISTENER = "check the address, and that whoever should listen on {address} has been started."
IF_EXPECTED = " If the wait is expected, wrap it in `with hs.expect_wait(...)`."


@dataclass(frozen=True)
class Rule:
    """`explanation` and `hint` are formats over `causes.words_for`, so names from the job go in as words."""

    kind: str
    applies: Callable[[Hang], bool]
    explanation: str
    hint: str
    words: Callable[[Hang], Mapping[str, object]] | None = None  # more words, or others in place of the usual
    sites: Callable[[Hang], list[Site]] | None = None  # in place of `blame.sites_for`, unless it finds none
    chain: Callable[[Hang], list[Link]] | None = None  # in place of `chain.chain_for`


def roots_of(hang: Hang, kind: str) -> list[Node]:
    return [root for root in hang.roots if root.kind == kind]


def death_before(hang: Hang, waiter: Node) -> Node | None:
    """A thread or child whose death may be why nobody ends this one's wait."""
    if not waiter.wait:
        return None
    earliest = waiter.wait["since_ns"] - int(_native.thresholds.DEATH_EXPLAINS_S * 1e9)
    deaths = [node for node in hang.graph.nodes.values() if node.kind == "death" and "died" in node.facts]
    recent = [node for node in deaths if node.pid == waiter.pid and node.data.get("since_ns", earliest) >= earliest]
    return max(recent, key=lambda node: node.data.get("since_ns", 0), default=None)


def earlier(dead: Node) -> str:
    return f"Earlier, {label(dead)} {dead.facts['died']}{f' at {dead.site}' if dead.site else ''}."


def uncaught_error(hang: Hang) -> Node | None:
    """The exception that ended a script, if its main thread has gone on to wait at exit as part of the hang."""
    return noted_at_exit(hang, "uncaught")


def noted_at_exit(hang: Hang, kind: str) -> Node | None:
    """The node of that kind in a process whose main thread is part of the hang."""
    notes = {node.pid: node for node in hang.graph.nodes.values() if node.kind == kind}
    mains = (node for node in hang.reached if node.pid in notes and node.data.get("tid") == node.pid)
    return next((notes[main.pid] for main in mains), None) if notes else None


def cycle_through(*kinds: str) -> Callable[[Hang], bool]:
    return lambda hang: hang.is_cycle and any(root.kind in kinds for root in hang.roots)
