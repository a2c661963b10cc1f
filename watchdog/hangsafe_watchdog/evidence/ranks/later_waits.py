"""Ties a wait that is only seen from outside, such as a CUDA sync, back to the collective that it is really for."""

from __future__ import annotations

import re

from hangsafe._diagnosis.graph import Graph, Node
from hangsafe._diagnosis.ranks.matching import World
from hangsafe._diagnosis.ranks.records import Member

_POLLS_A_CALL = re.compile(r"\.(is_completed|done|query|[Tt]est(all|any|some)?)\(")


def tie_to_collectives(graph: Graph, members: list[Member], worlds: dict[str, World]) -> None:
    """The wait stays unproven, since that it is for the collective is an inference."""
    gpus = {node.pid: node for node in graph.nodes.values() if node.kind == "gpu"}
    for member in members:
        if member.running and member.pid:
            if gpu := gpus.get(member.pid):
                _tie(gpu, member, worlds[member.world], on_gpu=True)
            elif member.main and _may_be_for_a_call(member.main):
                _tie(member.main, member, worlds[member.world], on_gpu=False)


def _may_be_for_a_call(thread: Node) -> bool:
    """It is blocked in native code, or polls a handle."""
    if thread.wait is None or thread.wait["serial"] or thread.data.get("targets"):
        return False
    lines = [site.quoted().code for site in (thread.site, thread.facts.get("loop")) if site]
    return thread.wait["kind"] == "futex" or any(map(_POLLS_A_CALL.search, lines))


def _tie(node: Node, member: Member, world: World, on_gpu: bool) -> None:
    groups = [group for group in member.groups.values() if group.device or not on_gpu]
    latest = [group.ops(lane)[-1] for group in groups for lane in group.lanes]
    if held_up := [op for op in latest if not op.call.finished and world.is_held_up(op)]:
        node.data.update({"targets": [op.node.id for op in held_up], "mode": "all", "activity": 0, "excuse": ""})
