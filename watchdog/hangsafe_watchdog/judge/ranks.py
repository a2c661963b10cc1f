"""Joins the ranks of a job, on this host and on the others, into one graph."""

from __future__ import annotations

from dataclasses import replace

from hangsafe._base import marks
from hangsafe._diagnosis.facts import Death, Seen
from hangsafe._diagnosis.graph import Node
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.ranks.matching import link_ranks
from hangsafe._diagnosis.ranks.records import Member
from hangsafe._diagnosis.ranks.story import story_of
from hangsafe._native import thresholds as limits

from .gpus import streams_in_nccl
from .scene import Scene, copy_of
from .unjoined import unjoined_ranks

_OWN_KINDS = ("meeting", "rank", "unseen-ranks")
_OLD_WAIT_S = 0.2  # before which the other hosts are not asked


class Ranks:
    """Made before the edges are followed, since a collective leads to threads of other ranks."""

    def __init__(self, scene: Scene, deaths: dict[int, Death]) -> None:
        self._scene, graph, look = scene, scene.graph, scene.look
        worlds = [node for node in graph.nodes.values() if node.kind == "world"]
        for world in worlds:
            self._count_traffic(world)
        for thread in scene.job.threads(scene.job.processes.values()) if worlds else ():
            if thread.work and thread.node:
                thread.node.facts["has_work"] = True
        ended = [_copy(each) for each in look.ended_ranks]
        killed = {pid for pid, death in deaths.items() if death.code < 0}
        for seen in (each for each in ended if each.state == "dead" and each.pid in killed):
            for node in (each for each in seen.nodes if each.kind == "world"):
                node.facts["death"] = deaths[seen.pid].how
        self.members = (
            [member for seen in [*self.local(), *ended] for member in seen.members(look.now_ns)] if worlds else []
        )
        self._here = list(self.members)
        for name, abroad in look.abroad.items():
            for seen in map(_copy, abroad.processes):
                self._add_abroad(name, seen)
            graph.notes += [f"{host} cannot be reached: {why}." for host, why in list(abroad.unreachable.items())[:3]]
        self.members += unjoined_ranks(scene, self.members)
        unreachable = {name: {host: set[int]() for host in each.unreachable} for name, each in look.abroad.items()}
        self._worlds = link_ranks(graph, self.members, unreachable)
        for lead in scene.job.leads:  # one that has made no communicator yet has only its launcher's word
            if (rank := lead.process.sample.rank) and rank[1] > 1 and lead.process.uses_gpu:
                scene.thread_node(*lead.id).facts.setdefault("label", f"rank {rank[0]}")
        for node in [each for each in graph.nodes.values() if each.kind == "unseen-ranks"] if worlds else ():
            node.data["expected_for"] = float(any(each.pending for each in look.abroad.values()))
            if node.facts["state"] == "unjoined":
                self._allow_for_late_start(node)

    def _allow_for_late_start(self, unseen: Node) -> None:
        """Any process that works may yet start a rank, or be one that is still importing its libraries."""
        scene = self._scene
        worked_at = max((each.worked_at for each in scene.job.processes.values()), default=0.0)
        scene.count(unseen, worked_at)
        waits = (node.wait for node in scene.graph.nodes.values() if node.wait and node.wait["kind"] == "collective")
        is_early = max((wait["seconds"] for wait in waits), default=0.0) < limits.CONNECT_S
        if is_early and scene.now - worked_at < scene.job.quiet_after:
            unseen.data["expected_for"] = 1.0

    def local(self) -> list[Seen]:
        nodes: dict[int, list[Node]] = {}
        for node in self._scene.graph.nodes.values():
            if node.pid and node.kind not in _OWN_KINDS:
                nodes.setdefault(node.pid, []).append(node)
        recordings = self._scene.recordings
        return [
            Seen(recordings[pid].own_pid, own, "stopped" * (recordings[pid].state == "stopped"))
            if pid in recordings
            else Seen(pid, own)
            for pid, own in nodes.items()
        ]

    def complete(self) -> None:
        """Once the edges have been followed."""
        scene, graph = self._scene, self._scene.graph
        gpus = {node.pid: node for node in graph.nodes.values() if node.kind == "gpu"} if self.members else {}
        for member in (each for each in self.members if each.running and each.pid):
            if on_gpu := [gpus[member.pid]] if member.pid in gpus else streams_in_nccl(scene, member.pid):
                for node in on_gpu:
                    self._tie(node, member, on_gpu=True)
            elif member.main and self._may_await_a_call(member.main):
                self._tie(member.main, member, on_gpu=False)
        for world in self._worlds.values():
            world.complete()
        ranks = {member.pid: member.rank for member in self.members if member.pid and member.size > 1}
        for batch in [node for node in graph.nodes.values() if node.kind == "torch-batch" and node.pid in ranks]:
            for worker in graph.blockers(batch):
                worker.facts["label"] += f" of rank {ranks[batch.pid]}"
        present: dict[str, set[int]] = {}
        for member in self._here:
            present.setdefault(member.world, set()).add(member.rank)
        waits = (node.wait for node in graph.nodes.values() if node.pid and node.wait and not node.data.get("idle"))
        waiting = bool(present) and any(wait["seconds"] >= _OLD_WAIT_S for wait in waits)
        spread = (each.world for each in self._here if each.running and len(present[each.world]) < each.size)
        scene.wanted.worlds = dict.fromkeys(spread, waiting)

    def is_ours(self, hang: Hang) -> bool:
        """Among hosts, the watcher of the lowest rank that can be reached writes the report."""
        abroad = self._scene.look.abroad
        if not abroad:
            return True
        if (story := story_of(hang)) is None:
            return any(node.pid for node in hang.roots)
        world = story.waiters[0].member.world
        reporting = map(_copy, abroad[world].reporting if world in abroad else [])
        theirs = [member for seen in reporting for member in seen.members(hang.graph.now_ns)]
        ranked = [member for member in [*self._here, *theirs] if member.world == world and member.running]
        return not ranked or not min(ranked, key=lambda member: member.rank).host

    def _count_traffic(self, world: Node) -> None:
        """A library's own threads, or the GPU, move a collective's data."""
        if process := self._scene.job.processes.get(world.pid):
            self._scene.count(world, max(each.worked_at for each in process.subtree()))
            world.data["progress"] = process.sample.gpu_changes
            nodes = (each.node for each in process.threads.values() if each.node)
            world.data["expected_for"] = max((each.data.get("expected_for", 0.0) for each in nodes), default=0.0)
            for thread in (each for each in process.pausing if each.node and each.is_pending(self._scene.now)):
                thread.node.facts["first_try"] = True  # type: ignore[union-attr]

    def _add_abroad(self, world: str, seen: Seen) -> None:
        graph = self._scene.graph
        theirs = [member for member in seen.members(graph.now_ns) if member.world == world]
        if any(member.node and member.node.id ^ seen.salt in graph.nodes for member in theirs):
            return  # another watcher of this same host
        self.members += theirs
        if seen.state not in ("exited", "dead"):
            graph.nodes.update((node.id, node) for node in seen.nodes)

    def _may_await_a_call(self, main: Node) -> bool:
        """It is blocked in native code, or polls through native code and finds all else the same."""
        thread = self._scene.thread_of(main)
        if thread is None or main.wait is None or main.wait["serial"] or main.data.get("targets"):
            return False
        return main.wait["kind"] == "futex" or bool(
            thread.repeats and thread.turn and thread.turn.state == marks.OPAQUE
        )

    def _tie(self, node: Node, member: Member, on_gpu: bool) -> None:
        """The wait stays unproven, since that it is for the collective is an inference."""
        groups = [group for group in member.groups.values() if group.device or not on_gpu]
        latest = [group.ops(lane)[-1] for group in groups for lane in group.lanes]
        if held_up := [op for op in latest if not op.call.finished and self._worlds[member.world].is_held_up(op)]:
            node.data.update({"targets": [op.node.id for op in held_up], "mode": "all", "activity": 0, "excuse": ""})
            node.facts.pop("why", None), node.facts.pop("timeout", None)


def _copy(seen: Seen) -> Seen:
    return replace(
        seen, nodes=[Node(copy_of(each.data), each.pid, each.seen_at, dict(each.facts)) for each in seen.nodes]
    )
