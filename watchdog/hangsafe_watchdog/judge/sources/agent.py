"""Finishes what the agents have recorded: edges between processes, and which guessed enders still count."""

from __future__ import annotations

import re
from functools import lru_cache

from hangsafe._base import marks
from hangsafe._diagnosis.graph import Graph, Node
from hangsafe._diagnosis.sites import Site
from hangsafe_watchdog.evidence.jobs import Job
from hangsafe_watchdog.evidence.journals import Journals
from hangsafe_watchdog.evidence.outside.loops import Loop, loop_around, sets_a_time

from .children import Children, Marked

_GUESSED = (marks.OPEN, marks.SHARED, marks.ALARM)
_ENDS_A_WAIT = re.compile(r"\.(put|get|set|notify|release|task_done|set_result|wait)(_nowait|_all)?\(")
_LINES_AHEAD = 8
_SLEEPS = ("sleep", marks.SLEEP_WITH_TIMER)


class AgentWaits:
    def __init__(self, job: Job, journals: Journals) -> None:
        self._children = Children(journals)
        self._tries: dict[tuple[int, int], int] = {}  # The first serial seen, by thread and start of its wait.

    def oldest_wait(self) -> float:
        self._children.remember_dead()
        return 0.0  # its waits are recorded ones

    def add_to(self, graph: Graph) -> None:
        marked = Marked(graph)
        if not marked.roles:
            return
        waiters = [node for node in graph.nodes.values() if node.wait]
        self._note_first_tries(waiters)
        self._children.link(graph, marked)
        for node in marked.of(marks.DEATH, marks.TASK):
            _describe(graph, node, marked)
        for node in marked.of(marks.TASK):
            _settle_sleep(graph, node, marked)
        for waiter in waiters:
            _settle_lock(graph, waiter, marked)
        running = {worker for op in graph.nodes.values() if op.kind == "op" for worker in graph.blockers(op)}
        for node in marked.of(marks.WORKERS, *_GUESSED):
            _drop_idle(graph, node, marked, running)
        reached = graph.reach(node for node in waiters if not node.data.get("idle"))
        for node in marked.of(*_GUESSED):
            if node in reached:
                _drop_those_behind(graph, node, marked)
                _excuse_timeouts(graph, node, marked)
                node.facts["open_ended"] = not any("died" in each.facts for each in graph.blockers(node))
        for waiter in waiters:
            _leave_to_lead(graph, waiter, marked)
            if any(each in marked.roles or each.kind in ("end", "future") for each in graph.blockers(waiter)):
                waiter.facts["only_if_lead"] = waiter.data.get("tid") == waiter.pid

    def _note_first_tries(self, waiters: list[Node]) -> None:
        """A timed wait that has not been retried may be no more than a sleep."""
        tries = {}
        for node in waiters:
            if (wait := node.wait) and wait["deadline_ns"]:
                key = (node.id, wait["since_ns"])
                tries[key] = self._tries.get(key, wait["serial"])
                loop = _retry_loop(node) if tries[key] != wait["serial"] else None
                # Its tries may be the turns of a loop that ends by itself, as in `for _ in range(9): stop.wait(1)`.
                is_paced = bool(loop and loop.bounded and wait["kind"] in ("event", "condition", "queue"))
                node.facts["first_try"] = tries[key] == wait["serial"] or is_paced
                node.facts["may_give_up"] = bool(loop and loop.limited)
        self._tries = tries


def _retry_loop(waiter: Node) -> Loop | None:
    """The user's loop around a timed wait, unless it is a library under that line that tries again."""
    site = waiter.site
    return loop_around(waiter.pid, [site]) if site and site.is_users and sets_a_time(waiter.pid, site) else None


def _describe(graph: Graph, node: Node, marked: Marked) -> None:
    node.seen_at = Site(*site) if (site := node.data.get("site")) else None
    role, text = marked.roles[node]
    if role == marks.TASK:
        loop = loop_around(node.pid, [node.site]) if text in _SLEEPS and node.site else None
        if loop and (loop.heartbeat or _only_polls(node, loop)):
            node.facts.update(heartbeat=loop.heartbeat, may_give_up=loop.limited or text == marks.SLEEP_WITH_TIMER)
        if loop and _only_polls(node, loop):
            node.data.update({"progress": 0, "activity": marked.activity(node.pid)})
            node.facts.update(doing="only sleeps and tries again", polls=True)
        elif text:
            node.data.update({"excuse": "sleep", "expected_for": 1.0 if text == "timer" else 0.0})
        return
    node.facts.update(label=node.name, doing=text, died=text)
    for thread in graph.blockers(node):
        if thread.gone:
            thread.data["name"] = node.name
            thread.facts.update(doing=text, died=text)
            thread.seen_at = node.seen_at
    node.point_to([])


def _only_polls(task: Node, loop: Loop) -> bool:
    """Whether it has woken time and again in a loop that awaits nothing else, and that only others can end."""
    if task.data.get("progress", 0) <= 2 or loop.bounded or loop.endless:
        return False
    return len(re.findall(r"\b(await|async|yield)\b|\.put_nowait\(|\.get_nowait\(", loop.code)) == 1


def _settle_sleep(graph: Graph, task: Node, marked: Marked) -> None:
    """A sleeping task points at the rest of its loop, which matters only if it polls for what they might do."""
    if marked.roles[task][1] not in _SLEEPS:
        return
    others = [each for each in graph.blockers(task) if not (each.facts.get("heartbeat") or each.facts.get("polls"))]
    task.point_to([])
    if task.facts.get("polls"):
        task.data["activity"] += sum(each.data.get("progress", 0) for each in others)
        task.facts["may_give_up"] |= any(each.excuse or each.data.get("expected_for") for each in others)
        task.point_to([each for each in others if "died" in each.facts][-1:])


def _settle_lock(graph: Graph, waiter: Node, marked: Marked) -> None:
    """A lock taken by a bare acquire() may be a signal, which is as alive as whoever might release it."""
    targets = graph.blockers(waiter)
    if not targets or targets[0].kind not in ("lock", "import"):
        return
    lock = targets[0]
    role, name = marked.role(lock)
    for holder in graph.blockers(lock):
        if holder.gone and role in (marks.LOCK, marks.FORKED):
            holder.data["name"] = holder.name or name
    if marked.role(targets[-1])[0] != marks.RELEASERS:
        return
    waiter.point_to([lock])
    if lock.data.get("provable") or any("died" in holder.facts for holder in graph.blockers(lock)):
        return
    releasers = graph.blockers(targets[-1])
    moves = sum(each.data.get("progress", 0) + each.data.get("activity", 0) for each in releasers)
    lock.data["activity"] = moves + marked.activity(lock.pid)
    if any(each.excuse or each.facts.get("first_try") for each in releasers):
        lock.data["expected_for"] = 1.0


def _drop_idle(graph: Graph, node: Node, marked: Marked, running: set[Node]) -> None:
    """Threads that wait for the node themselves, for work or to exit are not who it is waiting for."""
    role, text = marked.roles[node]
    enders, moves = [], 0
    for ender in graph.blockers(node):
        thread = next(iter(graph.blockers(ender)), ender) if marked.role(ender)[0] == marks.PID else ender
        kind = thread.wait["kind"] if thread.wait else ""
        if kind == "work" or (thread.data.get("state") == "worker" and thread not in running):
            moves += thread.data.get("progress", 0)
            node.data["provable"] = False
        elif role == marks.WORKERS or not (_is_out(graph, thread, node, marked) or thread.gone):
            enders.append(ender)
    node.point_to(enders)
    node.data["activity"] = node.data.get("activity", 0) * (role == marks.SHARED) + moves
    if role != marks.WORKERS or not enders:
        node.data["activity"] += marked.activity(node.pid)
    if role == marks.OPEN and text:
        node.facts["remark"] = text


def _is_out(graph: Graph, party: Node, node: Node, marked: Marked) -> bool:
    if party.facts.get("heartbeat") and node.kind not in ("lock", "semaphore"):  # which it may hold
        return True
    if party.wait and party.wait["kind"] == "shutdown" and party.pid == node.pid:
        return True
    is_same = marked.roles[node][0] == marks.SHARED
    return any(
        each is node or (is_same and each.kind == node.kind and marked.role(each) == marked.roles[node])
        for each in graph.blockers(party)
    ) and not (party.kind == "task" and node.kind == "lock")


def _drop_those_behind(graph: Graph, node: Node, marked: Marked) -> None:
    """One that merely joins the waiter can get at everything. It counts if its next lines would end the wait."""
    enders = graph.blockers(node)
    if node.kind == "lock":
        return
    behind = [each for each in enders if _only_joins(graph, each) and node in graph.reach([each])]
    others = [each for each in enders if each not in behind]
    node.point_to(others or [each for each in behind if each.site and _goes_on_to_end_it(each.site)])


def _only_joins(graph: Graph, party: Node) -> bool:
    if party.kind == "task":
        return all(each.kind == "task" for each in graph.blockers(party))
    return party.wait is not None and party.wait["kind"] in ("join", "future", "shutdown")


@lru_cache(maxsize=256)
def _goes_on_to_end_it(site: Site) -> bool:
    following = (Site(site.file, site.line + step, "").quoted().code for step in range(1, _LINES_AHEAD + 1))
    return site.is_users and any(map(_ENDS_A_WAIT.search, following))


def _excuse_timeouts(graph: Graph, node: Node, marked: Marked) -> None:
    """`event.wait(60)` is how threads, and threading.Timer, sleep."""
    waiters = [each for each in graph.nodes.values() if each.wait and node.id in each.data.get("targets", [])]
    enders = graph.blockers(node)
    timed = bool(waiters) and all(each.facts.get("first_try") for each in waiters)
    is_sleep = timed and (node.kind in ("event", "condition") or not enders)
    if (is_sleep and not any("died" in each.facts for each in enders)) or marked.roles[node][0] == marks.ALARM:
        node.point_to([])
        node.data["excuse"] = "sleep"


def _leave_to_lead(graph: Graph, waiter: Node, marked: Marked) -> None:
    """A helper that waits for a lock is no hang by itself, unless that can be seen to have no end."""
    targets = graph.blockers(waiter)
    is_agents = targets and (targets[0].kind == "import" or "lock" in marked.role(targets[0])[0])
    if not is_agents or (waiter.data.get("tid") == waiter.pid and not marked.parents.get(waiter.pid)):
        return
    reached = graph.reach(targets)
    only_locks = all(each.kind in ("thread", "lock", "import") for each in reached)
    if not any("died" in each.facts for each in reached) and not (
        only_locks and waiter in reached and len(reached) > 2
    ):
        waiter.data["idle"] = True
