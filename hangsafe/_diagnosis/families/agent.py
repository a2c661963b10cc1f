"""Causes and words for the standard library's waits: locks, queues, futures, threads and pools."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from hangsafe._base import marks

from ..blame import batch_takers
from ..graph import Node
from ..hang import Hang
from ..rule import CYCLE, IF_EXPECTED, Rule, cycle_through, death_before, earlier, roots_of, uncaught_error
from ..sites import Site
from ..vocabulary import Relation, awaited, label, listed, opening_label

_MOST_SITES = 6
_TASK_DONE = "call `task_done()` once for every item that is taken, in a `finally` block so that nothing skips it."

LABELS = {
    "end": "the end of {name}",
    "import": "the import of {name}",
    "future": 'the result of "{name}"',
    "queue-room": 'room in queue "{name}"',
    "queue-tasks": 'task_done() on queue "{name}"',
    "workers": 'pool "{name}"',
    "connection": "data from {name}",
}
UNNAMED = {
    "end": "the end of a thread",
    "future": "a future",
    "queue-room": "room in a queue",
    "queue-tasks": "task_done() on a queue",
    "workers": "a pool",
    "connection": "data on a connection",
}
RELATIONS = {
    ("end", "thread"): Relation("is up to", same=True),
    ("process", "thread"): Relation("waits for", same=True),
    ("import", "thread"): Relation("under way in", clause=True),
    ("future", "thread"): Relation("running on", clause=True),
    ("future", "executor"): Relation("needs a free worker of"),
    ("executor", "thread"): Relation("needs to get back"),
    ("lock", "task"): Relation("held by", clause=True),
    ("lock", "death"): Relation("held by", clause=True),
}
WAITS = {
    "join": "{name} to end",
    "shutdown": "{name} to end, so that the interpreter can exit",
    "work": "work",
}


def _role(node: Node) -> str:
    return node.mark[0]


def _hung(test: Callable[[Hang], object]) -> Callable[[Hang], bool]:
    return lambda hang: hang.verdict != "slow" and bool(test(hang))


def _users(sites: Iterable[Site | None]) -> list[Site]:
    return list({(site.file, site.line): site for site in sites if site and site.is_users}.values())[:_MOST_SITES]


def _at(site: Site | None) -> str:
    return f" at {site}" if site else ""


def _waiter_behind(hang: Hang, node: Node) -> Node:
    """The nearest thread or task that waits for the node at a line of the user's."""
    behind = hang.reached[node]
    while behind and not (behind.site and behind.site.is_users):
        behind = hang.reached[behind]
    return behind or hang.waiters[0]


def _forked(hang: Hang) -> Node | None:
    return next((node for node in hang.reached if _role(node) == marks.FORKED), None)


def _fork_words(hang: Hang) -> dict[str, object]:
    node = _forked(hang)
    assert node
    taken = next((node.taken_at(holder) for holder in hang.graph.blockers(node)), None)
    tie = f"took it{_at(taken)} and held it" if node.kind in ("lock", "import") else "served it"
    return {"child": node.pid, "thing": label(node), "thread": node.mark[1], "tie": tie}


def _fork_sites(hang: Hang) -> list[Site]:
    node = _forked(hang)
    return _users([_waiter_behind(hang, node).site]) if node else []


def _inherited(hang: Hang) -> Node | None:
    locks = [node for node in roots_of(hang, "lock") if _role(node) == marks.INHERITED]
    return locks[0] if hang.is_cycle and locks else None


def _inherited_words(hang: Hang) -> dict[str, object]:
    lock = _inherited(hang)
    assert lock
    return {"child": lock.pid, "thing": label(lock), "taken": _at(lock.taken_at(hang.graph.blockers(lock)[0]))}


def _inherited_sites(hang: Hang) -> list[Site]:
    lock = _inherited(hang)
    assert lock
    waits = [node.site for node in hang.roots if lock in hang.graph.blockers(node)]
    return _users([*waits, lock.taken_at(hang.graph.blockers(lock)[0])])


def _dead(hang: Hang) -> Node | None:
    return next((node for node in hang.roots if "died" in node.facts), None)


def _dead_process(hang: Hang) -> bool:
    return (dead := _dead(hang)) is not None and "exit_code" in dead.facts


def _death_words(hang: Hang) -> dict[str, object]:
    dead = _dead(hang)
    assert dead
    thing = hang.reached[dead]
    if thing and thing.kind == "lock":
        loss = f" while it held {label(thing)}"
    elif thing and thing.kind in ("thread", "task"):
        loss = f", and {label(thing)} was probably waiting for it"
    else:
        loss = f", and the wait for {label(thing)} probably depended on it" if thing else ""
    if dead.site and dead.site.is_users:
        fix = f"fix the error at {dead.site}, and release or signal in a `with` or `finally` block"
        fix += ", so that waiters go on"
    else:
        fix = f"fix the error that ended {label(dead)}. It was raised in a library, so check what that was given"
    killer = " SIGKILL often comes from the out-of-memory killer: see `dmesg`." * (dead.facts.get("exit_code") == -9)
    return {"dead": label(dead), "died": f"{dead.facts['died']}{_at(dead.site)}{loss}", "killer": killer, "fix": fix}


def _death_sites(hang: Hang) -> list[Site]:
    dead = _dead(hang)
    assert dead
    thing = hang.reached[dead]
    own = _users([dead.site, thing.taken_at(dead) if thing else None])
    return own if dead.site and own else _users([*own, _waiter_behind(hang, dead).site])


def _own_lock(hang: Hang) -> Node | None:
    locks = [node for node in roots_of(hang, "lock") if _role(node)]
    return locks[0] if hang.is_cycle and len(hang.roots) == 2 and locks else None


def _own_lock_words(hang: Hang) -> dict[str, object]:
    lock = _own_lock(hang)
    assert lock
    holder = hang.graph.blockers(lock)[0]
    or_else = ", or use an RLock. Take no lock in a signal handler or `__del__`, which interrupt its holder."
    return {
        "holder": opening_label(holder),
        "taken": _at(lock.taken_at(holder)),
        "again": _at(holder.site),
        "or_else": or_else if holder.kind == "thread" else ": an asyncio lock cannot be taken twice.",
    }


def _own_lock_sites(hang: Hang) -> list[Site]:
    lock = _own_lock(hang)
    assert lock
    holder = hang.graph.blockers(lock)[0]
    return _users([holder.site, lock.taken_at(holder)])


def cycle_words(hang: Hang) -> dict[str, object]:
    alike: dict[tuple[str, Site | None], list[Node]] = {}
    for party in (node for node in hang.roots if node.kind in ("thread", "task")):
        alike.setdefault((awaited(hang.graph, party), party.site), []).append(party)
    clauses = [
        f"{label(first)} {f'and {len(rest)} more wait' if rest else 'waits'} for {what}{_at(site)}"
        for (what, site), (first, *rest) in alike.items()
    ]
    pools = [label(node) for node in hang.roots if node.kind in ("executor", "workers")]
    return {"cycle": listed(clauses), "pools": listed(pools)}


def _is_agents_cycle(hang: Hang) -> bool:
    ours = all(_role(node) or node.kind in ("thread", "end", "future") for node in hang.roots)
    waits_outside = any(node.wait and not node.wait["serial"] for node in roots_of(hang, "thread"))
    has_ours = any(node.kind not in ("thread", "lock") for node in hang.roots)
    return hang.is_cycle and ours and has_ours and not waits_outside


def _idle_consumers(hang: Hang) -> list[Node]:
    """Those who might call the task_done() that a cycle waits for, if they are all back at a `get`."""
    consumers = [each for node in roots_of(hang, "queue-tasks") for each in hang.graph.blockers(node)]
    waited_for = [[node.kind for node in hang.graph.blockers(each)] for each in consumers]
    return consumers if _is_agents_cycle(hang) and all(kinds == ["queue"] for kinds in waited_for) else []


def _consumer_words(hang: Hang) -> dict[str, object]:
    consumers = _idle_consumers(hang)
    first, rest = consumers[0], len(consumers) - 1
    who = f"{opening_label(first)} and {rest} more wait" if rest else f"{opening_label(first)} waits"
    return {"consumers": f"{who} for {awaited(hang.graph, first)}{_at(first.site)}"}


def _starved_loader(kind: str, applies: Callable[[Hang], bool]) -> Rule:
    return Rule(
        kind,
        _hung(lambda hang: applies(hang) and _starved_worker(hang)),
        "{worker} waits for {thing}{worker_at}. {taker} might end that wait, but needs the batch first.",
        "find out who should end the wait at {site}, and why it did not. Each worker runs its own copy of the dataset, "
        "so each needs an end marker or signal of its own.",
        words=_starved_words,
    )


def _starved_worker(hang: Hang) -> Node | None:
    """A loader's worker, if the cycle is no more than its wait and that for its batch."""
    takers = batch_takers(hang)
    if not takers or roots_of(hang, "lock") or roots_of(hang, "barrier"):
        return None
    waiters = (root for root in hang.roots if root.wait and root not in takers)
    return next((each for each in waiters if any(node.is_guess for node in hang.graph.blockers(each))), None)


def _starved_words(hang: Hang) -> dict[str, object]:
    worker = _starved_worker(hang)
    assert worker
    return {
        "worker": opening_label(worker),
        "thing": awaited(hang.graph, worker),
        "worker_at": _at(worker.site),
        "taker": opening_label(batch_takers(hang)[0]),
    }


def _unsignalled(hang: Hang) -> list[Node]:
    guessed = [
        node for node in hang.roots if node.is_guess or _role(node) == marks.WORKERS or "is_signal" in node.facts
    ]
    return guessed if len(guessed) == len(hang.roots) and not hang.is_cycle else []


def _unsignalled_words(hang: Hang) -> dict[str, object]:
    root = hang.roots[0]
    waiter = hang.reached[root] or hang.waiters[0]
    first = (
        f"{opening_label(waiter)} waits for {label(root)}{_at(waiter.site)}, and no"
        if waiter is not hang.waiters[0]
        else "No"
    )
    remark = f": {root.facts['remark']}" if "remark" in root.facts else ""
    death = f" {earlier(dead)}" if (dead := _dead_child(hang)) else ""
    return {"nobody": f"{first}thing is seen that would end that wait{remark}.{death}"}


def _dead_child(hang: Hang) -> Node | None:
    """A library completes a task's future when data comes, which a dead child may have been meant to send."""
    root, waiter = hang.roots[0], hang.reached[hang.roots[0]]
    awaits_data = root.kind in ("future", "connection") and waiter is not None and waiter.kind == "task"
    dead = death_before(hang, hang.waiters[0]) if awaits_data else None
    return dead if dead and "exit_code" in dead.facts else None


def _unsignalled_sites(hang: Hang) -> list[Site]:
    direct = [node.site for node in hang.reached if any(each in hang.roots for each in hang.graph.blockers(node))]
    return _users([*direct, dead.site if (dead := _dead_child(hang)) and _users(direct) else None])


def _blocks_exit(hang: Hang) -> bool:
    exiting = any(node.wait and node.wait["kind"] == "shutdown" for node in hang.reached)
    return exiting and bool(_unsignalled(hang))


def _exit_words(hang: Hang) -> dict[str, object]:
    error = uncaught_error(hang)
    if error is None:
        return {**_unsignalled_words(hang), "first": "", "when": "before the script ends"}
    return {**_unsignalled_words(hang), "first": f"fix the error{_at(error.site)}; ", "when": "in a `finally` block"}


def _exit_sites(hang: Hang) -> list[Site]:
    error, loops = uncaught_error(hang), _unsignalled_sites(hang)
    return _users([*loops, error.site]) if error and loops else loops


CAUSES = [
    Rule(
        "left-by-fork",
        _hung(_forked),
        "Pid {child} inherited {thing} through a fork. In the parent {thread} {tie}, and fork copies no other thread.",
        'start processes with the "spawn" or "forkserver" method, or fork before any thread is started.',
        words=_fork_words,
        sites=_fork_sites,
    ),
    Rule(
        "left-by-fork",
        _hung(_inherited),
        "Pid {child} inherited {thing} through a fork, already locked. Its parent took it{taken}, and a release there "
        "does not reach the child's copy.",
        "release {thing} before starting processes.",
        words=_inherited_words,
        sites=_inherited_sites,
    ),
    Rule(
        "worker-died",
        _hung(_dead_process),
        "The {dead} {died}.",
        "find out why it died.{killer} ProcessPoolExecutor, unlike Pool or a bare queue, raises when a worker dies.",
        words=_death_words,
        sites=_death_sites,
    ),
    Rule(
        "owner-gone",
        _hung(_dead),
        "Earlier, {dead} {died}.",
        "{fix}.",
        words=_death_words,
        sites=_death_sites,
    ),
    Rule(
        "pool-starved",
        _hung(cycle_through("executor")),
        "Every worker of {pools} is waiting, so none is left to run what they wait for: {cycle}.",
        "do not wait inside a task for another of the same executor; give the inner tasks an executor of their own.",
        words=cycle_words,
    ),
    Rule(
        "lock-cycle",
        _hung(_own_lock),
        "{holder} took {locks}{taken}, and asks for it again{again} without having released it.",
        "release it first{or_else}",
        words=_own_lock_words,
        sites=_own_lock_sites,
    ),
    Rule(
        "import-cycle",
        _hung(cycle_through("import")),
        CYCLE,
        "do not wait for a thread or take a shared lock while a module is being imported; move that into a function.",
        words=cycle_words,
    ),
    Rule(
        "lock-cycle",
        _hung(lambda hang: _is_agents_cycle(hang) and roots_of(hang, "lock")),
        CYCLE,
        "release {locks} before waiting at {holder_site}.",
        words=cycle_words,
    ),
    Rule(
        "wait-cycle",
        _hung(_idle_consumers),
        "{consumers}, so an item was probably taken and never marked as done.",
        _TASK_DONE,
        words=_consumer_words,
    ),
    _starved_loader("queue-cycle", cycle_through("queue")),
    _starved_loader("wait-cycle", lambda hang: hang.is_cycle),
    Rule(
        "wait-cycle",
        _hung(_is_agents_cycle),
        CYCLE,
        "each waits for another to act first: do what the others are waiting for before the wait at {site}.",
        words=cycle_words,
    ),
    Rule(
        "exit-blocked",
        _hung(_blocks_exit),
        "{nobody}",
        "{first}tell the loop at {site} to stop {when}, or make it a daemon.",
        words=_exit_words,
        sites=_exit_sites,
    ),
    Rule(
        "never-signalled",
        _hung(lambda hang: _unsignalled(hang) and hang.roots[0].kind == "queue-tasks"),
        "{nobody}",
        "keep a consumer running until the queue is empty, and " + _TASK_DONE,
        words=_unsignalled_words,
        sites=_unsignalled_sites,
    ),
    Rule(
        "never-signalled",
        _hung(_unsignalled),
        "{nobody}",
        "find out who should end the wait at {site}, and why it did not." + IF_EXPECTED,
        words=_unsignalled_words,
        sites=_unsignalled_sites,
    ),
]
