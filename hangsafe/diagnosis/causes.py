"""Why a hang happened, in words. To add a cause, add a row to CAUSES."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from .blame import sites_for
from .graph import Node
from .hang import Hang
from .report import Cause
from .vocabulary import awaited, doing, duration, label, listed, relation


@dataclass(frozen=True)
class Rule:
    """`explanation` and `hint` are formats over the words of `_words`."""

    kind: str
    applies: Callable[[Hang], bool]
    explanation: str
    hint: str


def _roots(hang: Hang, kind: str) -> list[Node]:
    return [root for root in hang.roots if root.kind == kind]


def _cycle_through(kind: str) -> Callable[[Hang], bool]:
    return lambda hang: hang.is_cycle and bool(_roots(hang, kind))


def _excused_by(excuse: str) -> Callable[[Hang], bool]:
    return lambda hang: hang.verdict == "slow" and hang.roots[0].excuse == excuse


def _is_long_sleep(hang: Hang) -> bool:
    """In a chain of ops that each sleep a little, the sleep that happens to be going on explains nothing."""
    return _excused_by("sleep")(hang) and (hang.quiet_for or 0) > hang.seconds / 4


def _is_lock_order(hang: Hang) -> bool:
    only_locks = all(root.kind in ("thread", "lock") for root in hang.roots)
    return hang.is_cycle and only_locks and len(_roots(hang, "lock")) > 1


_ROOT = "The root blocker is {root}{at}, which {doing}."
_STALL = _ROOT[:-1] + "; no progress was seen, though a poll that would have ended looks the same."
_CYCLE = "The waits form a cycle: {cycle}."
_IF_EXPECTED = " If the wait is expected, wrap it in `with hs.expect_wait(...)`."

# The first row that applies is the cause.
CAUSES = [
    Rule("terminal-input", _excused_by("terminal"), _ROOT, "answer the prompt."),
    Rule(
        "long-sleep",
        _is_long_sleep,
        "The root blocker is {root}{at}, in one long sleep.",
        "shorten the sleep, or let it end." + _IF_EXPECTED,
    ),
    Rule(
        "long-work",
        lambda hang: hang.verdict == "slow",
        "It is held up by {root}{at}, and work is going on.",
        "let it finish." + _IF_EXPECTED,
    ),
    Rule(
        "owner-gone",
        lambda hang: hang.roots[0].gone,
        "It depends on {root}, which has ended.",
        "find out why {root} ended early, and release what it holds in a `with` or `finally` block.",
    ),
    Rule(
        "pool-starved",
        _cycle_through("pool"),
        "Every worker of {pools} is waiting, so none is left to run what they wait for: {cycle}.",
        "do not wait inside an op; list what it needs in `reads`, so that it starts when that is ready.",
    ),
    Rule("lock-cycle", _is_lock_order, _CYCLE, "take {locks} in the same order everywhere."),
    Rule("lock-cycle", _cycle_through("lock"), _CYCLE, "release {locks} before waiting at {holder_site}."),
    Rule(
        "wait-cycle",
        lambda hang: hang.is_cycle,
        _CYCLE,
        "remove the wait at {site}: what it waits for cannot start until it is over. In an op, list the var in `reads` "
        "or push the rest as another op.",
    ),
    Rule(
        "stream-stalled",
        lambda hang: bool(_roots(hang, "stream")),
        _ROOT[:-1] + "; a very long kernel looks the same.",
        "check the kernels launched up to {site} for an endless loop, or a wait on a value that is never written."
        + _IF_EXPECTED,
    ),
    Rule(
        "completion-missing",
        lambda hang: hang.roots[0].data.get("state") == "awaiting-done",
        _STALL,
        "make every path through the op pushed at {site} call `done()` or `done(error)`." + _IF_EXPECTED,
    ),
    Rule(
        "op-stalled",
        lambda hang: _op_run_by(hang, hang.roots[0]) is not None,
        _STALL,
        "find out what the op is waiting for at {site}, and give that wait a timeout." + _IF_EXPECTED,
    ),
    Rule("no-progress", lambda hang: True, _STALL, "find out what should have happened at {site}." + _IF_EXPECTED),
]


def rule_for(hang: Hang) -> Rule:
    return next(rule for rule in CAUSES if rule.applies(hang))


def explain(hang: Hang) -> tuple[str, Cause]:
    """The summary and the cause."""
    rule, words = rule_for(hang), _words(hang)
    waiter = hang.waiters[0]
    waits = (
        "is deadlocked waiting" if hang.verdict == "deadlock" else f"has waited {duration(hang.graph.waited(waiter))}"
    )
    opening = f"{label(waiter)} {waits} for {awaited(hang.graph, waiter)}{_at(waiter)}."
    cause = Cause(rule.kind, rule.hint.format_map(words), [site.quoted() for site in sites_for(hang)])
    return f"{opening} {rule.explanation.format_map(words)}", cause


def _at(node: Node) -> str:
    if node.site is None:
        return ""
    return f" (pushed at {node.site})" if node.kind == "op" else f" at {node.site}"


def _op_run_by(hang: Hang, thread: Node) -> Node | None:
    if thread.kind != "thread":
        return None
    return next((node for node in hang.reached if node.kind == "op" and thread in hang.graph.blockers(node)), None)


def _in_role(hang: Hang, node: Node) -> str:
    """A worker's name means little to the reader, so name the op that it is running."""
    op = _op_run_by(hang, node)
    return f"{label(op)} on {label(node)}" if op else label(node)


def _cycle(hang: Hang) -> str:
    """Threads that wait for the same at the same line share a clause."""
    alike: dict[tuple[str, object], list[Node]] = {}
    for thread in _roots(hang, "thread"):
        alike.setdefault((awaited(hang.graph, thread), thread.site), []).append(thread)
    clauses = [
        f"{_in_role(hang, first)} {f'and {len(rest)} more wait' if rest else 'waits'} for {what}"
        for (what, _), (first, *rest) in alike.items()
    ]
    for op in _roots(hang, "op"):
        earlier = [node for node in hang.graph.blockers(op) if node.kind == "op"]
        clauses += [f"{label(op)} {relation(op, node).phrase} {label(node)}" for node in earlier[:1]]
    return listed(clauses or [label(node) for node in hang.roots])


def _words(hang: Hang) -> dict[str, object]:
    root, sites = hang.roots[0], sites_for(hang)
    locks = _roots(hang, "lock")
    holders = [holder for lock in locks for holder in hang.graph.blockers(lock)]
    return {
        "root": _in_role(hang, root),
        "doing": doing(hang.graph, root, hang.verdict),
        "at": _at(root),
        "site": sites[0] if sites else "the top of its stack",
        "cycle": _cycle(hang),
        "locks": listed([label(lock) for lock in locks]),
        "pools": listed([label(pool) for pool in _roots(hang, "pool")]),
        "holder_site": next((holder.site for holder in holders if holder.site), "the line above"),
    }
