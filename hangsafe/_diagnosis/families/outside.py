"""Causes and words for what is seen from outside a process: pipes, sockets, file locks and signals."""

from __future__ import annotations

from collections.abc import Callable

from hangsafe._base import marks

from ..blame import MAX_SITES, sites_for
from ..graph import Node
from ..hang import Hang
from ..rule import (
    CYCLE,
    IF_EXPECTED,
    NOBODY_LISTENS,
    START_THE_LISTENER,
    Rule,
    cycle_through,
    death_before,
    earlier,
    roots_of,
)
from ..sites import Site
from ..vocabulary import Relation, awaited, doing, label, listed

_ENDED_FROM_WITHIN = ("poll-loop", "pipe-silent", "fifo-unopened", "thread-blocked")

RELATIONS = {
    ("pipe", "thread"): Relation("open at its other end in", clause=True),
    ("socket", "thread"): Relation("open at its other end in", clause=True),
    ("file-lock", "thread"): Relation("held by", clause=True),
    ("mutex", "thread"): Relation("held by", clause=True),
    ("child", "thread"): Relation("run by", same=True),
    ("join", "thread"): Relation("that of", clause=True),
}


def _root_is(cause: str) -> Callable[[Hang], bool]:
    def applies(hang: Hang) -> bool:
        # A stuck op keeps its own cause, with these words for what its thread is doing.
        runs_an_op = any(node.kind == "op" for node in hang.reached)
        is_it = hang.roots[0].kind == "thread" and hang.roots[0].facts.get("outside") == cause
        return is_it and hang.verdict == "stalled" and not hang.is_cycle and not runs_an_op

    return applies


def _stalled_cycle(*kinds: str) -> Callable[[Hang], bool]:
    return lambda hang: hang.verdict == "stalled" and cycle_through(*kinds)(hang)


def _death_before(hang: Hang) -> Node | None:
    root = hang.roots[0]
    return death_before(hang, root) if root.facts.get("outside") in _ENDED_FROM_WITHIN else None


def _root_sites(hang: Hang) -> list[Site]:
    dead = _death_before(hang)
    more = [site for site in (hang.roots[0].facts.get("loop"), dead and dead.site) if site and site.is_users]
    return list({(site.file, site.line): site for site in [*sites_for(hang), *more]}.values())[:MAX_SITES]


def _behind_file_lock(hang: Hang) -> bool:
    return hang.verdict == "stalled" and any(node.kind == "file-lock" for node in hang.reached)


def _others_are_working(hang: Hang) -> bool:
    root = hang.roots[0]
    return hang.verdict == "slow" and root is hang.waiters[0] and "remark" in root.facts and not root.excuse


def _why_unnamed(hang: Hang) -> str:
    root = hang.roots[0]
    if any(node.pid == root.pid and node.mark[0] == marks.SELF for node in hang.graph.nodes.values()):
        return " Python's own locks and queues would have been named, so the wait is probably in native code."
    # Without a line, it may not be Python at all.
    return " With the agent on, as by `hs.watch()`, Python's own locks and queues are named." if root.site else ""


def _words(hang: Hang) -> dict[str, object]:
    graph, root = hang.graph, hang.roots[0]
    locks = [label(node) for node in hang.reached if node.kind == "file-lock"]
    predicate = doing(graph, root, hang.verdict)
    if root is not hang.waiters[0]:
        about = f"The root blocker is {label(root)}{f' at {root.site}' if root.site else ''}, which {predicate}."
    else:  # the opening has said what it waits for
        about = "" if predicate.startswith("waits for") else f"It {predicate}."
    sentences = [about, root.facts.get("remark")]
    if root.facts.get("keeps_gil"):
        sentences.append("It keeps the GIL meanwhile, so no other Python thread can run.")
    if dead := _death_before(hang):
        sentences.append(earlier(dead))
    clauses = [f"{label(each)} waits for {awaited(graph, each)}" for each in roots_of(hang, "thread")]
    return {
        "file_lock": locks[0] if locks else "the lock",
        "root_waits": "".join(f"{sentence} " for sentence in sentences if sentence),
        "cycle": listed(clauses),
        "why_unnamed": _why_unnamed(hang),
    }


def _in_cycle(kind: str, applies: Callable[[Hang], bool], hint: str) -> Rule:
    return Rule(kind, applies, CYCLE, hint, words=_words)


def _at_root(kind: str, then: str, hint: str) -> Rule:
    return Rule(kind, _root_is(kind), "{root_waits}" + then, hint, words=_words, sites=_root_sites)


def _unheard(hang: Hang) -> Node | None:
    """A thread that is blocked in native code, or polls, in a process that tries to connect in vain."""
    return hang.roots[0] if "unheard" in hang.roots[0].facts else None


def _is_native_after_fork(hang: Hang) -> bool:
    return hang.verdict == "stalled" and not hang.is_cycle and "threads_left" in hang.roots[0].facts


def _fork_words(hang: Hang) -> dict[str, object]:
    root = hang.roots[0]
    count, library = root.facts["threads_left"], root.facts["library"]
    return {
        **_words(hang),
        "left": f"Pid {root.pid} was forked from a process with {count} other thread{'s' * (count > 1)}",
        "library": library or "native code",
    }


def _is_silent_cycle(hang: Hang) -> bool:
    """Nobody in it is held up as it writes, or waits for anything but data."""
    others = [root for root in hang.roots if root.kind != "thread"]
    is_silent = all(each.facts.get("outside") in ("pipe-silent", "socket-silent") for each in others)
    return hang.verdict == "stalled" and hang.is_cycle and is_silent


def _full_pipe_under_lock(hang: Hang) -> bool:
    is_full = any(root.facts.get("outside") == "pipe-full" for root in hang.roots)
    return is_full and _stalled_cycle("lock")(hang)


def _feeder_at_exit(hang: Hang) -> bool:
    is_exiting = any(node.wait and node.wait["kind"] == "shutdown" for node in hang.reached)
    return is_exiting and _root_is("pipe-full")(hang) and hang.roots[0].name == "QueueFeederThread"


CAUSES = [
    Rule(
        "nobody-listens",
        lambda hang: _unheard(hang) is not None,
        NOBODY_LISTENS,
        START_THE_LISTENER,
        words=lambda hang: {"address": hang.roots[0].facts["unheard"]},
    ),
    Rule(
        "exit-blocked",
        _feeder_at_exit,
        "That thread feeds a multiprocessing queue, which still holds items that nobody reads.",
        "empty the queue before the script ends, or call its `cancel_join_thread()` if those items can be lost.",
    ),
    Rule(
        "left-by-fork",
        _is_native_after_fork,
        "{root_waits}{left}. A fork copies none of them, so {library} is probably waiting for one, or for "
        "a lock that one held.",
        'start processes with the "spawn" or "forkserver" method, or fork before {library} is first used.',
        words=_fork_words,
    ),
    Rule(
        "pipe-silent",
        _is_silent_cycle,
        "Every side is waiting to read: {cycle}.",
        "find out which side should have written, and why it did not.",
        words=_words,
    ),
    _in_cycle(
        "pipe-cycle", _full_pipe_under_lock, "do not write to the pipe while holding {locks}, which its reader needs."
    ),
    Rule(
        "gpu-stalled",
        lambda hang: hang.verdict == "stalled" and bool(roots_of(hang, "gpu")),
        "All that time {root} {doing}, so a kernel launched before that call has not ended; a very long kernel looks "
        "the same.",
        "check the kernels launched up to {site} for an endless loop, or a wait on a value that is never written. A "
        "job that is started with `hangsafe run` has its launches recorded, and its report names the kernel.",
    ),
    _in_cycle(
        "gil-cycle",
        lambda hang: _stalled_cycle("gil")(hang) and bool(roots_of(hang, "mutex")),
        "release the GIL before taking the native mutex, or do not run Python while holding the mutex.",
    ),
    _in_cycle("mutex-cycle", _stalled_cycle("mutex"), "take native mutexes once each, and in one order everywhere."),
    _in_cycle(
        "file-lock-held",
        _stalled_cycle("file-lock"),
        "release {file_lock} before waiting for a process that needs it.",
    ),
    _in_cycle(
        "pipe-cycle",
        _stalled_cycle("pipe", "socket"),
        "read what the other side sends, and close or write what it reads, before waiting for it. For a subprocess, "
        "`communicate()` does both; for a multiprocessing queue, call `get()` before `join()`.",
    ),
    _at_root("process-stopped", "", "find out who stopped it, and continue it with `kill -CONT`."),
    Rule(
        "file-lock-held",
        _behind_file_lock,
        "{root_waits}Until that changes, {file_lock} stays taken.",
        "find out why the holder does not get on at {site}, or release the lock before it waits.",
        words=_words,
    ),
    _at_root("file-lock-held", "", "lock the file once, and close every descriptor that holds the lock."),
    _at_root(
        "socket-silent",
        "Nothing has moved on it.",
        "check the peer, and give the socket or request at {site} a timeout." + IF_EXPECTED,
    ),
    _at_root(
        "pipe-silent",
        "Nothing is being written to it.",
        "close the write end wherever it is not needed, since the read at {site} ends only when every copy is closed.",
    ),
    _at_root("pipe-full", "Nothing is reading it.", "read the pipe from another thread while {site} writes to it."),
    _at_root("fifo-unopened", "", "check that {site} should open a FIFO, and start whatever opens its other end."),
    _at_root(
        "poll-loop",
        "Each turn of its loop finds the same state, and nothing in the job is working that might change it.",
        "find out what should end the loop at {site}, such as the removal of a stale file, and give it a deadline."
        + IF_EXPECTED,
    ),
    _at_root(
        "mutex-abandoned", "", "unlock the mutex before its thread ends, and start processes with spawn, not fork."
    ),
    _at_root("disk-stalled", "", "check the mount, the device and `dmesg` for what {site} reads or writes."),
    _at_root("signal-awaited", "", "find out who should send the signal." + IF_EXPECTED),
    _at_root(
        "thread-blocked",
        "Nothing in the job is working that might end it.",
        "find out what should have happened at {site}.{why_unnamed}",
    ),
    Rule(
        "long-work",
        _others_are_working,
        "Work is going on elsewhere in the job, and may end it.",
        "let them finish." + IF_EXPECTED,
    ),
]
