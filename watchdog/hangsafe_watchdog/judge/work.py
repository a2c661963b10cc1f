"""Pieces of work: who waits for which, and when whoever runs one is judged as a main thread is."""

from __future__ import annotations

from collections import defaultdict

from hangsafe._base import marks
from hangsafe._diagnosis.facts import Span
from hangsafe._diagnosis.graph import Node
from hangsafe._native import thresholds as limits

from .processes import Process
from .scene import Scene


class Work:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._runners: list[tuple[Span, Node]] = []  # each with its thread, or its task
        self._by_key: dict[str, list[tuple[Span, Node]]] = defaultdict(list)
        for process in scene.job.processes.values():
            for span in process.spans:
                if runner := self._runner(process, span):
                    for key in {span.key, span.queue} - {"-"}:
                        self._by_key[key].append((span, runner))
                    self._runners += [(span, runner)] * (span.role != marks.HOLD)

    def _runner(self, process: Process, span: Span) -> Node | None:
        scene = self._scene
        node = scene.graph.nodes.get(span.thread)
        thread = node and scene.thread_of(node)
        if span.role == marks.HOLD:
            return node
        if node and thread and thread.work is span:
            others = [each for each in process.spans if each.thread == span.thread and each.role in marks.WORK]
            if span.name and (not span.is_task or len(others) == 1):  # else any of them may be what blocks the loop
                node.facts["label"] = span.name
            return node
        task = scene.graph.nodes.get(span.task) if thread and not thread.work and span.role in marks.WORK else None
        if task:
            task.facts["label"] = span.name
        return task

    def waiters(self, *roles: str) -> list[Node]:
        """Makes the waits of those that run such work count."""
        return [self._judged(span, node) for span, node in self._runners if span.role in roles]

    def bereaved(self) -> list[Node]:
        """Work that may be meant to last is judged all the same if a thread or task that it depends on has died."""
        pids = {death.pid for death in self._scene.marked(marks.DEATH)}
        calls = [(span, node) for span, node in self._runners if span.role == marks.CALL and node.pid in pids]
        self._scene.wanted.asked += {node.pid for _, node in calls if node.wait}
        found = [each for each in calls if any("died" in node.facts for node in self._scene.graph.reach(each[1:]))]
        return [self._judged(*each) for each in found]

    def _judged(self, span: Span, node: Node) -> Node:
        node.facts["is_work"], node.data["idle"] = True, False
        if node.kind == "task" and not node.wait:
            self._make_wait(span, node)
        return node

    def _make_wait(self, span: Span, task: Node) -> None:
        scene = self._scene
        task.data["wait"] = scene.new_wait("await", "", span.since)
        if span.due:
            task.facts["timeout"] = "It waits until a timer is due."
            if scene.job.is_near(span.since, span.due, scene.now):
                scene.excuse(task, task.facts["timeout"])

    def is_anyone_waiting(self) -> bool:
        """Whether a program is held up that a pool's tasks may be for. It may be on another host."""
        scene = self._scene
        leads = [scene.thread_node(*lead.id) for lead in scene.job.leads if not lead.is_service]
        return not leads or any(each.wait and not each.data.get("idle") and each.excuse != "terminal" for each in leads)

    def follow(self, node: Node) -> None:
        """A wait for a pool's task or lock."""
        scene = self._scene
        pool, key, queue = [*node.mark[1].split(), "", "", ""][:3]
        if found := self._by_key.get(key) or self._by_key.get(queue):
            span, _ = found[0]
            node.point_to([runner for _, runner in found])
            if span.role == marks.HOLD:
                node.facts["label"] = f'{pool} lock "{node.name}"'
                scene.open_to(node, scene.job.members)  # any client can release it
            else:
                node.facts["label"] = f"the result of {span.name}" if span.key == key else "a call that has not started"
                node.facts["is_queued"] = span.key != key
                if waiter := scene.reached[node]:  # the others that it asked for have probably come
                    waiter.facts.setdefault("awaited", node.facts["label"])
            return
        named = f'{pool} {node.kind} "{node.name}"' if node.name else f"a result from {pool}"
        node.facts.update(label=named, doing="has not come", is_unstarted=not node.name)
        node.data.update({"guessed": True, "mode": "any"})
        scene.open_to(node, scene.job.members)
        if pool not in scene.job.pools and pool != scene.job.unseen_pool:
            self._leave_to_stranger(node, queue)
            return
        if node.name and node.kind != "lock":
            node.facts["is_signal"] = True  # an event or a queue, which anyone may serve
            return
        node.point_to([runner for span, runner in self._runners if span.role != marks.REQUEST])
        if unscheduled := scene.job.pools.get(pool):
            node.facts["unscheduled"] = f"{pool} cannot schedule a task: {unscheduled}."
        elif not node.data["targets"]:
            scene.excuse(node, f"No task of {pool} is seen to be running, and why is not known.")
            # Workers take a while to start.
            quiet_since = max(node.data["since_ns"] / 1e9, node.data["activity"] / 1000)
            node.data["expected_for"] = max(quiet_since + limits.CONNECT_S - scene.now, 0.0)

    def _leave_to_stranger(self, node: Node, address: str) -> None:
        recording = self._scene.recordings.get(node.pid)
        if recording and address in recording.addresses:
            node.facts["unheard"] = address
        else:
            self._scene.excuse(node, "Whoever should answer is not seen, and may be working.")

    def goes_on(self, held: list[Node]) -> bool:
        """Whether other work is being done."""
        scene, job = self._scene, self._scene.job
        others = (scene.thread_of(node) for _, node in self._runners if node not in held)
        moved = [
            *(each.finished_work_at for each in job.processes.values()),
            *(each.moved_at for each in others if each),
        ]
        return scene.now - max(moved, default=0.0) < job.stall_after
