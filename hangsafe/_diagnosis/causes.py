"""Why a hang happened, in words. These are the general causes; `families/` has the particular ones."""

from __future__ import annotations

from collections.abc import Callable

from . import families
from .blame import sites_for
from .graph import Node
from .hang import Hang
from .naming import tell_apart
from .report import Cause
from .rule import CYCLE, IF_EXPECTED, ROOT, STALL, Rule, cycle_through, noted_at_exit, roots_of, uncaught_error
from .sites import Site
from .vocabulary import awaited, doing, duration, label, listed, opening_label, relation


def _excused_by(excuse: str) -> Callable[[Hang], bool]:
    return lambda hang: hang.verdict == "slow" and hang.roots[0].excuse == excuse


def _is_long_sleep(hang: Hang) -> bool:
    """In a chain of ops that each sleep a little, the sleep that happens to be going on explains nothing."""
    return _excused_by("sleep")(hang) and (hang.quiet_for or 0) > hang.seconds / 4


def _sleep_words(hang: Hang) -> dict[str, object]:
    """Whether it is one sleep or a loop of short ones is not known here, so the words must fit both."""
    root, first = hang.roots[0], hang.waiters[0]
    if root is first and root.wait and root.wait["kind"] == "sleep":
        seconds = duration(hang.graph.waited(root))
        return {"opening": f"{opening_label(root)} has been sleeping{_at(root)} for {seconds}.", "asleep": ""}
    return {"asleep": f"It is held up by {_in_role(hang, root)}{_at(root)}, which is sleeping."}


def _excused(hang: Hang) -> Node | None:
    """The nearest node for which the policy has said why it does not count as stalled."""
    nodes = (node for node in hang.graph.reach(hang.waiters) if "why" in node.facts)
    return next(nodes, None) if hang.verdict == "slow" else None


def _excuse_words(hang: Hang) -> dict[str, object]:
    node = _excused(hang)
    assert node
    is_other = node.kind == "thread" and node is not hang.waiters[0]
    return {"why": f"It is held up by {_in_role(hang, node)}{_at(node)}. " * is_other + node.facts["why"]}


def _lock_order_words(hang: Hang) -> dict[str, object]:
    locks = roots_of(hang, "lock")
    namesakes = len({lock.name for lock in locks}) < len(locks)
    return {"how": ". They are different locks of one name, so sort them first, as by `id()`" * namesakes}


def _is_lock_order(hang: Hang) -> bool:
    only_locks = all(root.kind in ("thread", "lock") for root in hang.roots)
    return hang.is_cycle and only_locks and len(roots_of(hang, "lock")) > 1


def _remedy_for_gone(hang: Hang) -> dict[str, object]:
    left = hang.reached[hang.roots[0]]
    verb = {"queue": "close", "barrier": "abort"}.get(left.kind) if left else None
    if left and verb:
        return {"remedy": f"have it {verb} {label(left)} in a `finally` block"}
    return {"remedy": "release what it holds in a `with` or `finally` block"}


def _gil_holder(hang: Hang) -> Node | None:
    holders = [holder for node in hang.reached if node.kind == "gil" for holder in hang.graph.blockers(node)]
    return holders[0] if holders and hang.verdict != "deadlock" else None


def _gil_words(hang: Hang) -> dict[str, object]:
    holder = _gil_holder(hang)
    assert holder
    return {"root": _in_role(hang, holder), "at": _at(holder), "doing": doing(hang.graph, holder, hang.verdict)}


def _gil_sites(hang: Hang) -> list[Site]:
    holder = _gil_holder(hang)
    assert holder
    sites = [node.site for node in (holder, _op_run_by(hang, holder)) if node]
    return [site for site in sites if site and site.is_users]


# The first row that applies is the cause.
CAUSES = [
    *families.CAUSES,
    Rule(
        "gil-held",
        lambda hang: _gil_holder(hang) is not None,
        "No Python code can run, because the GIL is kept by {root}{at}, which {doing}.",
        "make the native call at {site} release the GIL while it runs; with ctypes, use CDLL rather than PyDLL.",
        _gil_words,
        _gil_sites,
    ),
    Rule("terminal-input", _excused_by("terminal"), ROOT, "answer the prompt."),
    Rule(
        "wait-unseen",
        lambda hang: (node := _excused(hang)) is not None and node.excuse == "work",
        "{why}",
        "allow ptrace, for a firmer verdict.",
        _excuse_words,
    ),
    Rule("long-sleep", lambda hang: bool(_excused(hang)), "{why}", "let it finish." + IF_EXPECTED, _excuse_words),
    Rule("long-sleep", _is_long_sleep, "{asleep}", "let it finish, or have it pause less." + IF_EXPECTED, _sleep_words),
    Rule(
        "long-work",
        lambda hang: hang.verdict == "slow",
        "It is held up by {root}{at}, and work is going on.",
        "let it finish." + IF_EXPECTED,
    ),
    Rule(
        "owner-gone",
        lambda hang: hang.roots[0].gone,
        "It depends on {root}, which has ended.",
        "find out why {root} ended early, and {remedy}.",
        _remedy_for_gone,
    ),
    Rule(
        "pool-starved",
        cycle_through("pool"),
        "Every worker of {pools} is waiting, so none is left to run what they wait for: {cycle}.",
        "do not wait inside an op; list what it needs in `reads`, so that it starts when that is ready.",
    ),
    Rule("lock-cycle", _is_lock_order, CYCLE, "take {locks} in the same order everywhere{how}.", _lock_order_words),
    Rule("lock-cycle", cycle_through("lock"), CYCLE, "release {locks} before waiting at {holder_site}."),
    Rule(
        "barrier-cycle",
        cycle_through("barrier"),
        CYCLE,
        "make every party reach {barriers} the same number of times, and in the same order.",
    ),
    Rule(
        "queue-cycle",
        cycle_through("queue"),
        CYCLE,
        "do not wait at {site} for a thread that itself waits on {queues}; serve or close the queue first.",
    ),
    Rule(
        "wait-cycle",
        lambda hang: hang.is_cycle,
        CYCLE,
        "remove the wait at {site}: what it waits for cannot start until it is over. In an op, list the var in `reads` "
        "or push the rest as another op.",
    ),
    Rule(
        "completion-missing",
        lambda hang: hang.roots[0].data.get("state") == "awaiting-done",
        STALL,
        "make every path through the op pushed at {site} call `done()` or `done(error)`." + IF_EXPECTED,
    ),
    Rule(
        "op-stalled",
        lambda hang: _op_run_by(hang, hang.roots[0]) is not None,
        STALL,
        "find out what the op is waiting for at {site}, and give that wait a timeout." + IF_EXPECTED,
    ),
    Rule("no-progress", lambda hang: True, STALL, "find out what should have happened at {site}." + IF_EXPECTED),
]


def rule_for(hang: Hang) -> Rule:
    return next(rule for rule in CAUSES if rule.applies(hang))


def explain(hang: Hang) -> tuple[str, Cause]:
    """The summary and the cause."""
    tell_apart(hang)
    rule = rule_for(hang)
    sites = [site for site in (rule.sites and rule.sites(hang)) or sites_for(hang) if not site.is_standard]
    # A script that has raised is at fault for whatever its exit then waits for.
    if (error := uncaught_error(hang)) and error.site and error.site.is_users and error.site not in sites:
        sites = [*(site for site in sites if site.is_users), error.site]
    words = {**words_for(hang, sites), **(rule.words(hang) if rule.words else {})}
    cause = Cause(rule.kind, rule.hint.format_map(words), [site.quoted() for site in sites])
    sentences = [str(words["opening"]), rule.explanation.format_map(words), _why_exiting(hang)]
    return " ".join(filter(None, map(str.strip, sentences))), cause


def _why_exiting(hang: Hang) -> str:
    error = uncaught_error(hang)
    note = error or noted_at_exit(hang, "exit-handlers")
    if note is None:
        return ""
    who = "The script" if note.pid == hang.waiters[0].pid else f"Pid {note.pid}"
    if error is None:
        return f"{who} has reached its end, and is running its exit handlers."
    return f"{who} is exiting because of an uncaught {error.data['detail']}{_at(error)}."


def _opening(hang: Hang) -> str:
    waiter = hang.waiters[0]
    waits = (
        "is deadlocked waiting" if hang.verdict == "deadlock" else f"has waited {duration(hang.graph.waited(waiter))}"
    )
    return f"{opening_label(waiter)} {waits} for {awaited(hang.graph, waiter)}{_at(waiter)}."


def _at(node: Node) -> str:
    if node.site is None:
        return ""
    return f" (pushed at {node.site})" if node.kind == "op" else f" at {node.site}"


def _op_run_by(hang: Hang, thread: Node) -> Node | None:
    if thread.kind != "thread":
        return None
    return next((node for node in hang.ops if thread in hang.graph.blockers(node)), None)


def _in_role(hang: Hang, node: Node) -> str:
    """A worker's name means little to the reader, so name the op that it is running."""
    op = _op_run_by(hang, node)
    return f"{label(op)} on {label(node)}" if op else label(node)


def _cycle(hang: Hang) -> str:
    """Threads that wait for the same at the same line share a clause."""
    alike: dict[tuple[str, object], list[Node]] = {}
    for thread in roots_of(hang, "thread"):
        alike.setdefault((awaited(hang.graph, thread), thread.site), []).append(thread)
    clauses = [
        f"{_in_role(hang, first)} {f'and {len(rest)} more wait' if rest else 'waits'} for {what}"
        for (what, _), (first, *rest) in alike.items()
    ]
    for op in roots_of(hang, "op"):
        earlier = [node for node in hang.graph.blockers(op) if node.kind == "op"]
        clauses += [f"{label(op)} {relation(op, node).phrase} {label(node)}" for node in earlier[:1]]
    return listed(clauses or [label(node) for node in hang.roots])


def words_for(hang: Hang, sites: list[Site]) -> dict[str, object]:
    root = hang.roots[0]
    locks = roots_of(hang, "lock")
    holders = [holder for lock in locks for holder in hang.graph.blockers(lock)]
    return {
        "opening": _opening(hang),
        "root": _in_role(hang, root),
        "doing": doing(hang.graph, root, hang.verdict),
        "at": _at(root),
        "site": sites[0] if sites else "the top of its stack",
        "cycle": _cycle(hang),
        "locks": listed([label(lock) for lock in locks]),
        "barriers": listed([label(barrier) for barrier in roots_of(hang, "barrier")]),
        "queues": listed([label(queue) for queue in roots_of(hang, "queue")]),
        "pools": listed([label(pool) for pool in roots_of(hang, "pool")]),
        "holder_site": next((holder.site for holder in holders if holder.site), "the line above"),
    }
