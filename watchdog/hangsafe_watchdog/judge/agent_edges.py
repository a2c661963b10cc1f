"""What the agent's nodes lead to, once a wait has reached them."""

from __future__ import annotations

from hangsafe._base import marks
from hangsafe._diagnosis.graph import Node
from hangsafe._diagnosis.sites import Site

from .scene import Scene

_LOCKS = (marks.LOCK, marks.FORKED, marks.INHERITED)


def prepare(scene: Scene) -> None:
    """Comes before anything follows the edges."""
    graph = scene.graph
    for node in scene.marked(marks.DEATH, marks.TASK):
        node.seen_at = Site(*site) if (site := node.data.get("site")) else None
    for node in scene.marked(marks.DEATH, marks.TASK, marks.OPEN, marks.SHARED, marks.WORKERS):
        node.data["guessed"] = True
    for death in scene.marked(marks.DEATH):
        facts = {"doing": death.mark[1], "died": death.mark[1]}
        death.facts.update(facts, label=death.name)
        for thread in (each for each in graph.blockers(death) if each.gone):
            thread.data["name"], thread.seen_at = death.name, death.seen_at
            thread.facts.update(facts)
        death.point_to([])
    for lock in scene.marked(marks.LOCK, marks.FORKED):
        for holder in (each for each in graph.blockers(lock) if each.gone):
            holder.data["name"] = holder.name or lock.mark[1]
    for waiter in [node for node in graph.nodes.values() if node.wait]:
        match graph.blockers(waiter):
            case [lock, releasers] if releasers.kind == "releasers":
                waiter.point_to([lock])
                lock.facts["releasers"] = graph.blockers(releasers)


def can_be_cut(node: Node) -> bool:
    """Whether a thread other than the one that it leads to could end a wait for it, and only one of its process."""
    role = node.mark[0]
    is_kind = role in (marks.QUEUED, marks.PID) or (role in _LOCKS and node.kind == "lock")
    return is_kind and not node.data.get("provable") and bool(node.data.get("targets"))


def is_agents_wait(scene: Scene, waiter: Node) -> bool:
    return any(each.mark[0] or each.kind in ("end", "future", "import") for each in scene.graph.blockers(waiter))


def leave_to_leads(scene: Scene) -> None:
    """Helpers are often meant to wait. One that does is a hang by itself only if its wait is seen to have no end."""
    graph, leads = scene.graph, {scene.thread_node(*lead.id) for lead in scene.job.leads}
    for waiter in [node for node in graph.nodes.values() if node.wait and not node.data.get("idle")]:
        is_lead = waiter in leads if leads else waiter.data.get("tid") == waiter.pid
        if not is_lead and not waiter.wait["raisable"] and is_agents_wait(scene, waiter):  # type: ignore[index]
            reached = graph.reach(graph.blockers(waiter))
            only_locks = all(each.kind in ("thread", "lock", "import") for each in reached)
            in_cycle = only_locks and waiter in reached and len(reached) > 2
            has_died = graph.blockers(waiter)[0].kind in ("lock", "import") and any(
                "died" in each.facts for each in reached
            )
            waiter.data["idle"] = not (in_cycle or has_died)


def follow(scene: Scene, node: Node, waiter: Node | None) -> None:
    """`waiter` is the thread through which the node was first reached."""
    role, text = node.mark
    since = waiter.wait["since_ns"] / 1e9 if waiter and waiter.wait else scene.now
    if role == marks.TASK:
        _follow_task(scene, node, waiter)
    elif role == marks.PID:
        # Another thread of its parent may terminate it, and may be waiting for any other child until then.
        family = scene.below(node.pid)
        # One that has ended since the last sample has no node, and its end has yet to count as progress.
        others = (each for each in scene.job.threads(family[:1]) if each.is_python and each.node is not waiter)
        has_company = any(each.state != "housekeeper" for each in others)
        scene.open_to(node, [*scene.below(int(text)), *(family if has_company else family[:1])])
    elif role == marks.WORKERS or node.kind == "executor":
        _drop_idle(scene, node)
        if not scene.graph.blockers(node):
            scene.open_to(node, scene.below(node.pid))
        scene.allow_for_timers(node, since)
    elif node.is_guess:
        _drop_idle(scene, node)
        _drop_those_behind(scene, node)
        node.facts.update({"remark": text} if role == marks.OPEN and text else {})
        holders = scene.graph.blockers(node)
        if waiter and not holders:
            node.point_to(scene.held_up_by(waiter))
        if not (node.kind == "lock" and holders and all(each.kind == "task" for each in holders) and _is_works(waiter)):
            scene.open_to(node, scene.below(node.facts.get("founder", node.pid)))
            scene.leave_to_clients(node)
    elif not node.data.get("provable") and role != marks.DEATH:
        scene.open_to(node, scene.below(node.facts.get("founder", node.pid)))
        for thread in filter(None, map(scene.thread_of, node.facts.get("releasers", ()))):
            if thread.pause and not thread.is_still and thread.node is not waiter:
                scene.excuse(node, "A thread that can get at the lock is pausing, and may release it when it goes on.")
    elif node.kind == "lock":
        scene.allow_for_timers(node, since)


def _follow_task(scene: Scene, task: Node, waiter: Node | None) -> None:
    thread = waiter and scene.thread_of(waiter)
    if task.mark[1] == "sleep":
        task.facts["doing"] = "only sleeps and tries again" if thread and thread.is_still else "is sleeping"
    if not (_is_works(waiter or task) and scene.graph.blockers(task)):
        scene.open_to(task, scene.below(task.pid))


def _is_works(waiter: Node | None) -> bool:
    """Other requests come and go, and are not taken to be about to cancel this one."""
    return waiter is not None and waiter.kind == "task"


def _drop_idle(scene: Scene, node: Node) -> None:
    """Those that wait for the node themselves, for work or to exit are not who it is waiting for."""
    enders = []
    for ender in scene.graph.blockers(node):
        thread = scene.thread_of(ender)
        is_engines = ender.data.get("state") == "worker" and ender not in scene.op_runners
        if is_engines or (thread and thread.serves) or (ender.wait and ender.wait["kind"] == "work"):
            node.data["provable"] = False
            scene.count(node, thread.moved_at if thread and not thread.serves else 0.0)
        elif not node.is_guess or not (ender.gone or _is_out(scene, ender, node)):
            enders.append(ender)
    node.point_to(enders)


def _is_out(scene: Scene, party: Node, node: Node) -> bool:
    thread, kind = scene.thread_of(party), party.wait["kind"] if party.wait else ""
    if thread and thread.is_still and thread.turn and kind in ("", "event") and node.kind not in ("lock", "semaphore"):
        return thread.turn.looks_for == marks.FOR_NOTHING and not thread.turn.polled  # a heartbeat
    if party.kind == "task" and party.mark[1] == "sleep" and node.kind not in ("lock", "semaphore"):
        return True
    if thread and thread.tid == party.pid and thread.process.has_clients and not thread.work:
        if any(each.is_guess for each in scene.graph.blockers(party)):
            return True  # it keeps the server alive
    if kind == "shutdown" and party.pid == node.pid:
        return True
    is_shared = node.mark[0] == marks.SHARED
    awaited = scene.graph.blockers(party)
    waits_too = any(
        each is node or (is_shared and (each.kind, each.mark) == (node.kind, node.mark)) for each in awaited
    )
    return waits_too and not (party.kind == "task" and node.kind == "lock")


def _drop_those_behind(scene: Scene, node: Node) -> None:
    """One that merely joins the waiter can get at everything."""
    graph = scene.graph

    def only_joins(party: Node) -> bool:
        if party.kind == "task":
            return all(each.kind == "task" for each in graph.blockers(party))
        return party.wait is not None and party.wait["kind"] in ("join", "future", "shutdown")

    if node.kind != "lock":
        node.point_to([each for each in graph.blockers(node) if not (only_joins(each) and node in graph.reach([each]))])
