"""The one policy: from a series of looks to verdicts, and to whether the job as a whole is held up.

It reads nothing but the looks, not even a clock, so the same series always gives the same verdicts. Its thresholds are
all in csrc/graph/thresholds.inc.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._diagnosis.facts import Look, Wanted
from hangsafe._diagnosis.graph import Graph, Node

from . import agent_edges, gpus
from .children import Children
from .loaders import link_loaders
from .outside_edges import ThreadEdges
from .processes import Job
from .progress import Thread
from .proofs import Proofs
from .ranks import Ranks
from .rhythm import lost_rhythm, steps_stopped
from .scene import Scene
from .work import Work

if TYPE_CHECKING:
    from hangsafe._native import Finding


@dataclass
class Judgement:
    graph: Graph
    wanted: Wanted
    findings: list[Finding] = field(default_factory=list)
    fatal: Finding | None = None  # the one for which `--on-hang kill` ends the job now
    ranks: Ranks | None = None
    is_quiet: bool = False  # a lead has been for a while, so that whole looks are called for
    is_urgent: bool = False  # a proof is under way


class Policy:
    """`time_limit` is "alarm" or "timer" for a test that one of those is about to end, which is then no excuse."""

    def __init__(self, stall_after: float, kill_after: float, time_limit: str = "") -> None:
        self._kill_after = kill_after
        self._job, self._proofs = Job(stall_after, time_limit), Proofs()
        self._judge = _native.Judge(stall_after, longest_gap=math.inf)
        self._activity: dict[int, int] = {}

    def judge(self, look: Look) -> Judgement:
        job, scene = self._job, Scene(look, self._job)
        judgement = Judgement(scene.graph, scene.wanted)
        scene.wanted.leads = [lead.process.pid for lead in job.leads]
        lost = lost_rhythm(look, job.stall_after)
        judgement.is_quiet = bool(lost) or any(
            scene.now - lead.quiet_since >= job.quiet_after or lead.spins_on_gpu or _may_spin(scene, lead)
            for lead in job.leads
        )
        if not look.is_whole:
            return judgement

        agent_edges.prepare(scene)
        children = Children(scene)
        children.link()
        link_loaders(scene)
        self._proofs.settle(scene)
        ranks = judgement.ranks = Ranks(scene, children.deaths)
        agent_edges.leave_to_leads(scene)
        work, reached = Work(scene), scene.reached
        leads = [scene.thread_node(*lead.id) for lead in job.leads]
        _follow_waits(scene, children, work, [*work.waiters(marks.REQUEST), *work.bereaved()])
        waiting = [node for node in scene.graph.nodes.values() if node.wait and not node.data.get("idle")]
        _follow_waits(scene, children, work, [*leads, *waiting])
        if work.is_anyone_waiting():
            _follow_waits(scene, children, work, work.waiters(marks.JOB))
        ranks.complete()
        _follow_waits(scene, children, work, [])
        _heed_timeouts(scene, reached)
        self._keep_counts(scene.graph)
        self._ask(scene, reached)

        findings = self._judge.observe(scene.graph.data(), look.clock)
        waiters = [node for node in reached if node.wait and not node.data.get("idle")]
        job.is_overdue = any(self._judge.quiet_for(node.id) >= job.stall_after * 0.8 for node in waiters)
        judgement.findings = self._without_echoes(scene, findings, waiters)
        judgement.findings += steps_stopped(scene, lost, findings) if lost else []
        for finding in findings:
            if judgement.fatal is None and self._holds_up_job(scene, finding, ranks, work):
                hangs = (each for each in judgement.findings if each["verdict"] != "slow")
                judgement.fatal = finding if finding in judgement.findings else next(hangs, None)
        judgement.is_urgent = self._judge.suspicious or scene.wanted.soon
        return judgement

    def _keep_counts(self, graph: Graph) -> None:
        """A count falls when its thread ends, or for a moment no wait leads to its node. That is no progress."""
        for node in graph.find(self._activity):
            node.data["activity"] = max(node.data.get("activity", 0), self._activity[node.id])
        self._activity = {id: count for id, node in graph.nodes.items() if (count := node.data.get("activity"))}

    def _without_echoes(self, scene: Scene, findings: list[Finding], waiters: list[Node]) -> list[Finding]:
        """A wait that anyone might end is not a second hang while some of those are deadlocked, or stuck at work.

        Nor is a poll while another lead is stuck on something else, such as the file that it looks for.
        """
        graph = scene.graph
        stuck = [
            node
            for node in waiters
            if self._judge.quiet_for(node.id) >= scene.job.stall_after / 2
            and (node.facts.get("is_work") or scene.thread_of(node) in scene.job.leads)
            and not any(each.excuse or each.data.get("expected_for") for each in graph.reach([node]))
        ]
        is_work_stuck = any(node.facts.get("is_work") for node in stuck)
        is_more_than_polls = any(not any("loop" in each.facts for each in graph.reach([node])) for node in stuck)
        has_deadlock, kept = any(each["verdict"] == "deadlock" for each in findings), []
        for finding in (each for each in findings if each["verdict"] != "behind"):
            roots = list(graph.find(finding["roots"]))
            is_open = all(root.facts.get("is_open") and "died" not in root.facts for root in roots)
            is_of_work = any(node.facts.get("is_work") for node in graph.find(finding["waiters"]))
            is_echo = is_work_stuck or (is_more_than_polls and all("loop" in root.facts for root in roots))
            if finding["verdict"] == "deadlock" or not is_open or not (has_deadlock or (is_echo and not is_of_work)):
                kept.append(finding)
        return kept

    def _ask(self, scene: Scene, reached: dict[Node, Node | None]) -> None:
        """Only a process that is not at work is asked, and only while someone waits."""
        job, wanted = scene.job, scene.wanted
        if any(node.wait and not node.data.get("idle") for node in reached):
            idle = (each for each in job.members if scene.now - each.computed_at > job.quiet_after / 2)
            wanted.asked += [each.pid for each in idle if each.recording]
        wanted.helpers = [each.pid for each in job.processes.values() if each.is_helper]
        wanted.probed = [each.id for each in filter(None, map(scene.thread_of, reached)) if _may_spin(scene, each)]
        threads = job.threads(job.processes.values())
        wanted.recorded = {each.id for each in threads if each.node and each.node.wait and each.node.wait["serial"]}
        unplaced = (lead for lead in job.leads if not (lead.node and lead.node.site) and job.launched_by(lead.process))
        quiet = [lead.process.pid for lead in unplaced if scene.now - lead.quiet_since >= job.quiet_after]
        wanted.stacks = list(dict.fromkeys([*quiet, *wanted.stacks]))

    def _holds_up_job(self, scene: Scene, finding: Finding, ranks: Ranks, work: Work) -> bool:
        """A hang in a helper thread or child, beside a job that goes on, is no reason to end that."""
        job = scene.job
        leads = {scene.thread_node(*lead.id): lead for lead in job.leads}
        held = [node for node in scene.graph.find(finding["waiters"]) if node in leads or "is_work" in node.facts]
        if finding["verdict"] != "deadlock":
            held = [node for node in held if self._judge.quiet_for(node.id) >= self._kill_after]
        if finding["verdict"] == "slow" or not held:
            return False
        # The other ranks will come to need this one. Any other program that was launched beside it may not.
        is_rank = {member.pid for member in ranks.members if member.size > 1}
        others = [lead for node, lead in leads.items() if node not in held and node.id not in scene.stuck]
        goes_on = any(
            (scene.now - lead.moved_at < job.stall_after and not lead.serves)
            or scene.now - lead.process.worked_at < job.stall_after
            or lead.is_pending(scene.now)
            for lead in others
        )
        goes_on |= leads.keys().isdisjoint(held) and work.goes_on(held)
        return not goes_on or any(
            node.pid in is_rank or (node in leads and leads[node].process.sample.rank) for node in held
        )


def _follow_waits(scene: Scene, children: Children, work: Work, starts: list[Node]) -> None:
    """Also from what has been reached before, which may have new edges."""
    graph, reached = scene.graph, scene.reached
    queue: list[tuple[Node, Node | None]] = [(node, None) for node in starts]
    queue += [(each, waiter) for node, waiter in reached.items() for each in graph.blockers(node)]
    for node, waiter in queue:
        if node in reached:
            continue
        reached[node] = waiter
        if thread := scene.thread_of(node):
            ThreadEdges(scene, node, thread).add()
        elif node.kind == "stream":
            gpus.allow_for_peers(scene, node)
        elif node.mark[0] == marks.AWAITED:
            work.follow(node)
        elif node.pid and node.mark[0]:
            children.follow(node, waiter)
            agent_edges.follow(scene, node, waiter)
        elif node.pid and "version" in node.data and node.kind != "thread" and not graph.blockers(node):
            _leave_to_anyone(scene, node)
        queue += [(each, node if node.kind == "thread" or node.wait else waiter) for each in graph.blockers(node)]


def _may_spin(scene: Scene, thread: Thread) -> bool:
    """Whether it is worth finding out. After a turn that got somewhere, that is not so again for a while."""
    job, turn = scene.job, thread.turn
    has_moved = turn and turn.state in (marks.MOVED, marks.OPAQUE) and scene.now - turn.at < job.stall_after / 2
    return scene.now - thread.busy_since >= job.quiet_after and not has_moved


def _leave_to_anyone(scene: Scene, node: Node) -> None:
    """A recorded node that leads nowhere, such as an op that has yet to call done()."""
    processes = scene.below(node.pid)
    scene.open_to(node, processes)
    threads = [each.node for each in scene.job.threads(processes[:1]) if each.node]
    node.data["expected_for"] = max((each.data.get("expected_for", 0.0) for each in threads), default=0.0)
    if any(each.data.get("excuse") == "work" and not each.wait for each in threads):
        node.data["excuse"] = "work"


def _heed_timeouts(scene: Scene, reached: dict[Node, Node | None]) -> None:
    """A wait that will time out is only slow, unless whoever should end it is known, and so can be dead or stuck."""
    for node in [each for each in reached if "timeout" in each.facts and not each.excuse]:
        beyond = scene.graph.blockers(node)
        for each in beyond:
            beyond += [other for other in scene.graph.blockers(each) if each.kind == "task" and other not in beyond]
        enders = [each for each in beyond if each.kind != "task"]
        is_known = any(
            not each.is_guess
            or each.kind == "lock"
            or any("died" in other.facts for other in scene.graph.blockers(each))
            for each in enders
        )
        if not is_known:
            scene.excuse(node, node.facts["timeout"])
