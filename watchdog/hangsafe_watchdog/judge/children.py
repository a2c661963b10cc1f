"""The agent's edges between processes, and those to the multiprocessing children that have died."""

from __future__ import annotations

import signal
from collections import defaultdict
from dataclasses import replace

from hangsafe._base import marks
from hangsafe._diagnosis.facts import Death
from hangsafe._diagnosis.graph import Node
from hangsafe._native import thresholds as limits

from .scene import Scene

_MOST_FAMILY = 32  # as targets, which only shape the words


class Children:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._graph = scene, scene.graph
        self._parents = {each.pid: each.parent for each in scene.look.recordings if each.parent}
        self._families: dict[int, list[int]] = defaultdict(list)  # multiprocessing's own servers are in none
        for pid in (each.pid for each in scene.look.recordings if each.has_agent):
            self._families[self._founder(pid)].append(pid)
        deaths = {each.pid: each for each in scene.look.deaths}
        for node in scene.marked(marks.CHILD_EXIT):  # only a parent learns of the signal that ended its child
            child, _, code = node.mark[1].partition(" ")
            if child.isdecimal() and code.lstrip("-").isdecimal():
                known = deaths.get(int(child)) or Death(int(child), node.data["since_ns"])
                deaths[int(child)] = replace(known, parent=node.pid, code=int(code))
        self.deaths = deaths
        self._untimely = [
            each for each in deaths.values() if each.crash or each.locks or each.code not in (0, -signal.SIGTERM)
        ]

    def link(self) -> None:
        """The edges that a proof can rest on."""
        scene, graph = self._scene, self._graph
        for death in {each.parent: each for each in self._untimely}.values():
            self._node(death)  # it may also explain a wait that is only seen from outside
        for node in scene.marked(marks.PID):
            if node.mark[1].isdecimal() and int(node.mark[1]) in scene.job.processes:
                node.point_to([scene.thread_node(int(node.mark[1]))])
        locks = scene.marked(marks.SHARED_LOCK)
        held = {
            (node.mark, self._founder(node.pid)): node
            for node in locks
            if any(holder.pid == node.pid for holder in graph.blockers(node))
        }
        for node in locks:
            founder = node.facts["founder"] = self._founder(node.pid)
            if node.data["targets"]:
                continue
            if other := held.get((node.mark, founder)):
                node.data.update({key: other.data[key] for key in ("targets", "target_sites", "provable")})  # type: ignore[typeddict-item]
            elif deaths := [each for each in self._in_family(founder) if node.mark[1] in each.locks]:
                site = deaths[-1].locks[node.mark[1]]
                node.data.update({"targets": [self._node(deaths[-1]).id], "target_sites": [site]})
        for node in scene.marked(marks.WORKERS):
            if node.kind == "workers" and node.mark[1]:
                self._link_pool(node, node.mark[1])

    def follow(self, node: Node, waiter: Node | None) -> None:
        """Any process of the family may end a wait for a queue or an event that they share."""
        if node.mark[0] == marks.SHARED:
            founder = node.facts["founder"] = self._founder(node.pid)
            family = [self._scene.thread_node(pid) for pid in self._families[founder] if pid != node.pid]
            family.sort(key=lambda each: any(other.mark == node.mark for other in self._graph.blockers(each)))
            dead = [*self._graph.blockers(node), *self._latest_death(self._in_family(founder), waiter)]
            node.point_to([*dead, *family[:_MOST_FAMILY]])
        elif node.kind == "workers" and "crashes" not in node.facts:
            # One with no name left no record to tell its pool by.
            own = [
                each for each in self._in_family(self._founder(node.pid)) if each.pool == node.mark[1] or not each.name
            ]
            node.point_to([*self._latest_death(own, waiter), *self._graph.blockers(node)])

    def _link_pool(self, pool: Node, key: str) -> None:
        scene = self._scene
        workers = [each for each in scene.look.recordings if each.pool == key and each.pid in scene.job.processes]
        crashes = sorted(
            (each for each in self._untimely if each.crash and each.pool == key), key=lambda each: each.at_ns
        )
        latest = crashes[-(count := int(limits.CRASHES_A_WORKER) * max(len(workers), 1)) :]
        first_ns, last_ns = (latest[0].at_ns, latest[-1].at_ns) if latest else (0, 0)
        goes_on = scene.look.now_ns - last_ns < max(last_ns - first_ns, limits.RETRY_GRACE_S * 1e9)
        targets = self._graph.blockers(pool)
        if len(latest) == count and goes_on and len({each.site for each in latest}) == 1:
            # They die of one error as fast as they are replaced. That is not work, so all such deaths share a node.
            pool.facts["crashes"], targets = True, [self._node(latest[-1], alike=(pool.id, latest[-1].site))]
            survived_ns = first_ns - limits.RETRY_GRACE_S * 1e9  # a younger one may be on its way to the same end
            workers = [each for each in workers if min(data["since_ns"] for data in each.nodes) < survived_ns]
        pool.point_to([*targets, *(scene.thread_node(each.pid) for each in workers)])

    def _founder(self, pid: int) -> int:
        """The process at the top of its multiprocessing family."""
        for _ in self._parents:
            if pid not in self._parents:
                break
            pid = self._parents[pid]
        return pid

    def _in_family(self, founder: int) -> list[Death]:
        return [each for each in self._untimely if self._founder(each.parent) == founder]

    def _latest_death(self, deaths: list[Death], waiter: Node | None) -> list[Node]:
        began_ns = waiter.wait["since_ns"] if waiter and waiter.wait else self._graph.now_ns
        recent = [each for each in deaths if each.at_ns > began_ns - limits.DEATH_EXPLAINS_S * 1e9]
        return [self._node(each) for each in recent[-1:]]

    def _node(self, death: Death, alike: object = None) -> Node:
        node = self._scene.new_node(death.parent or death.pid, "death", death.name, alike or death.pid)
        label = f"process {death.name} (pid {death.pid})" if death.name else f"process {death.pid}"
        node.facts.update(label=label, doing=death.how, died=death.how, exit_code=death.code)
        node.seen_at, node.data["since_ns"] = death.site, death.at_ns
        return node
