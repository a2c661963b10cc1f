"""A story as a summary, the lines to blame and a chain. Ranks that agree are told once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from ..graph import Graph, Node
from ..hang import Hang
from ..report import Link, Party
from ..rule import NOBODY_LISTENS
from ..sites import Site
from ..streams import BLOCKING_LAUNCH
from ..vocabulary import awaited, doing, duration, label, listed
from .records import ANY, Member, Op
from .story import Story, Waiter

_NAMED_RANKS = 3
_MOST_RUNS = 6
_MOST_CLAUSES = 4
_MOST_LINES = 16
_MOST_SITES = 4
_ENDED_BY_ANYONE = ("queue", "event", "condition", "semaphore")
_SAME_BATCHES = (
    "give every rank the same number of batches, by padding or dropping the last, and skip a step on all ranks or none."
)
_NO_BRANCH = "take the call out of the branch that only some ranks run, or make every rank take that branch."
_NEW_GROUP = " Every rank has to make every `new_group` call, even for a group that it is not in."
_BLOCKING = " CUDA_LAUNCH_BLOCKING=1 is set, so the launch of a collective blocks until it has finished."


def ranks_text(ranks: Iterable[int]) -> str:
    """'rank 1', 'rank 0 and rank 2', or 'ranks 0-6, 8-4095'."""
    ordered = sorted(set(ranks))
    if len(ordered) <= _NAMED_RANKS:
        return listed([f"rank {rank}" for rank in ordered]) or "other ranks"
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:_MOST_RUNS]]
    return f"ranks {', '.join(words)}" + (f", … ({len(ordered)} in all)" if len(runs) > _MOST_RUNS else "")


def call_text(op: Op, tagged: bool = False) -> str:
    """'all_reduce #6 (float32 [4]) of group "1"'. `tagged` shows even the default tag, for comparison with others."""
    call = op.call
    if call.lane:
        peer = "any rank" if call.peer == ANY else f"rank {call.peer}"
        text = f"{call.kind} {'to' if call.kind == 'send' else 'from'} {peer}"
        details = [f"tag {call.tag}"] if call.tag > 0 or (tagged and call.tag == 0) else []
    elif op.group.name == "start-up":
        return call.kind if "rendezvous" in call.kind else f"{call.kind}'s rendezvous"
    elif call.kind == "new_group":
        return f"new_group of {ranks_text(op.group.ranks or [])}"
    else:
        text = f"{call.kind} #{call.sequence}"
        details = [] if call.peer is None else [f"root {call.peer}"]
    if data := " ".join(word for word in (call.dtype, call.shape) if word != "-"):
        details.insert(0, data)
    text += f" ({', '.join(details)})" if details else ""
    return text if op.group.name == "world" else f'{text} of group "{op.group.name}"'


def _at(site: Site | None) -> str:
    return f" at {site}" if site else ""


def _verb(count: int, one: str, several: str) -> str:
    return one if count == 1 else several


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _folded(waiters: list[Waiter]) -> list[list[Waiter]]:
    alike: dict[object, list[Waiter]] = {}
    for waiter in waiters:
        call, site = waiter.op.call, tuple(waiter.op.node.data.get("site") or ())
        # A ring of sends has another peer on every rank.
        peer = None if call.lane and len(waiters) > _MOST_CLAUSES else call.peer
        key = (waiter.op.group.key, call.kind, call.sequence, peer, call.tag, call.dtype, call.shape, site)
        alike.setdefault(key, []).append(waiter)
    return list(alike.values())


def _is_in_blocking_launch(waiter: Waiter) -> bool:
    return waiter.thread.wait is not None and waiter.thread.wait["name"] == BLOCKING_LAUNCH


def _use_tags(waiters: list[Waiter]) -> bool:
    return any(waiter.op.call.tag > 0 for waiter in waiters)


def _waiting(alike: list[Waiter], tagged: bool) -> str:
    ranks = {waiter.member.rank for waiter in alike}
    first = alike[0]
    text = call_text(first.op, tagged)
    if len({waiter.op.call.peer for waiter in alike}) > 1:
        text = f"{first.op.call.kind}, each for another rank"
    elif first.meeting.sequence < first.op.call.sequence:
        text += f", behind collective #{first.meeting.sequence}"
    return f"{ranks_text(ranks)} {_verb(len(ranks), 'waits', 'wait')} in {text}"


def _clauses(waiters: list[Waiter]) -> str:
    clauses, tagged = [], _use_tags(waiters)
    for alike in _folded(waiters):
        issued, blocked = alike[0].op.site, alike[0].thread.site
        elsewhere = blocked and issued and (blocked.file, blocked.line) != (issued.file, issued.line)
        clauses.append(_waiting(alike, tagged) + _at(issued) + (f" (blocked at {blocked})" if elsewhere else ""))
    more = [f"{len(clauses) - _MOST_CLAUSES} more"] if len(clauses) > _MOST_CLAUSES else []
    return "; ".join(clauses[:_MOST_CLAUSES] + more)


def _who(members: list[Member]) -> str:
    hosts = {member.host for member in members}
    return ranks_text(member.rank for member in members) + (f" on {hosts.pop()}" if len(hosts - {""}) == 1 else "")


class Teller:
    def __init__(self, hang: Hang, story: Story) -> None:
        self._hang, self._story = hang, story
        self._members: list[Member] = [node.facts["member"] for node in story.culprits if node.kind == "rank"]
        self._inner = self._own_hang()

    def _own_hang(self) -> Hang | None:
        """What the first rank at fault is stuck on, as if it had no peers."""
        culprit = self._story.culprits[0] if self._story.culprits else None
        if culprit is None or culprit.kind != "rank" or not culprit.data.get("targets"):
            return None
        if self._story.kind == "rank-stopped" or self._story.in_cycle:
            return None
        hang, thread = self._hang, culprit.facts["thread"]
        reached = hang.graph.reach([thread])
        # Ranks that wait behind it are no part of its own story, and leaving them out ends the recursion.
        graph = Graph(hang.graph.now_ns)
        graph.nodes = {number: node for number, node in hang.graph.nodes.items() if "meeting" not in node.facts}
        roots = [root for root in hang.roots if root in reached and root.kind != "meeting"]
        return Hang(hang.verdict, graph, [thread], roots or [thread], hang.quiet_for)

    # The summary.

    def words(self) -> dict[str, object]:
        story = self._story
        meeting = story.culprits[0].facts.get("meeting") if story.culprits else None
        # A rank that waits in the same call as one of the cycle is told with it.
        meetings = {waiter.node for waiter in story.in_cycle}
        told = [waiter for waiter in story.waiters if waiter.node in meetings] or story.waiters
        opening = "" if meeting and meeting.state == "mismatch" else f"{_capital(_clauses(told))}."
        return {
            "opening": opening,
            "fault": self._fault() + _BLOCKING * any(map(_is_in_blocking_launch, story.waiters)),
            "who": self._culprit_text(),
            "own_hint": self._own_hint(),
            "uneven_hint": _SAME_BATCHES if self._is_uneven() else _NO_BRANCH,
            "death_hint": self._death_hint(),
            "address": story.waiters[0].thread.facts.get("unheard"),
            "order_hint": _order_hint(story.in_cycle),
            "new_group": _NEW_GROUP * any(waiter.op.call.kind == "new_group" for waiter in told),
        }

    def _is_uneven(self) -> bool:
        """A rank that has gone another way at a branch looks the same in the records as one that has left a loop."""
        if not self._story.uneven:
            return False
        member, expected = self._story.uneven
        own = next((each.op.site for each in self._story.waiters if each.member is member), member.ended_at)
        return not (own and expected.site and own.branches() - expected.site.branches())

    def _death_hint(self) -> str:
        if (member := next(iter(self._members), None)) and member.death.startswith("died of") and member.ended_at:
            return f"fix the error at {member.ended_at}."
        who = self._culprit_text()
        return f"find out why {who} ended: its output has any exception, and `dmesg` shows a kill for memory."

    def _culprit_text(self) -> str:
        if self._story.raised:
            return _who([self._story.raised])
        if self._story.uneven:
            return _who([self._story.uneven[0]])
        if self._members:
            return _who(self._members)
        return ranks_text(rank for node in self._story.culprits for rank in node.facts.get("ranks", ()))

    def _fault(self) -> str:
        story = self._story
        if story.raised:
            error = story.raised.death.removeprefix("died of ")
            text = (
                f"Rank {story.raised.rank} raised {error}{_at(story.raised.ended_at)}, and is cleaning up after that."
            )
        elif story.kind == "nobody-listens":
            text = NOBODY_LISTENS.format(address=story.waiters[0].thread.facts["unheard"]).replace("It", "Each", 1)
        elif story.in_cycle and story.kind == "ranks-inconsistent":
            text = "They were given different addresses to meet at."
        elif story.in_cycle and self._members:
            text = f"{_capital(_who(self._members[:1]))} has not got there: {self._rest_of_cycle()}."
        elif story.in_cycle:
            text = "Each waits for a call that another has not made."
        elif self._inner:
            text = self._elsewhere(self._inner)
        else:
            text = f"{_capital(self._state(story.culprits[0]))}."
        if story.uneven and self._is_uneven():
            member, op = story.uneven
            text += f" Rank {member.rank} has made fewer calls{_at(op.site)} than rank {op.group.member.rank}."
        return text

    def _outside_collectives(self) -> list[Node]:
        """The threads of a cycle that wait for something else."""
        blocked = {waiter.thread for waiter in self._story.waiters}
        return [root for root in self._hang.roots if root.kind == "thread" and root not in blocked]

    def _own_wait(self, thread: Node) -> str:
        return f"{label(thread)} waits for {awaited(self._hang.graph, thread)}"

    def _rest_of_cycle(self) -> str:
        clauses = [self._own_wait(thread) + _at(thread.site) for thread in self._outside_collectives()[:_MOST_CLAUSES]]
        return (
            f"{'; '.join(clauses)}, which leads back to {ranks_text(each.member.rank for each in self._story.in_cycle)}"
        )

    def _state(self, culprit: Node) -> str:
        """Of a culprit that leads nowhere further."""
        if culprit.kind == "meeting":
            meeting = culprit.facts["meeting"]
            if meeting.state == "setup":
                return _disagreement(meeting.members)
            if meeting.state == "mismatch":
                return _difference(meeting.variants)
            if self._story.kind == "nobody-listens":
                return "nobody listens where they meet"
            if self._hang.verdict == "slow":
                return "every rank has entered it, and work is going on"
            return "every rank has entered it and none is moving, which points at the network"
        if culprit.kind == "unseen-ranks":
            who, count = self._culprit_text(), len(culprit.facts["ranks"])
            if culprit.facts["state"] == "unreachable":
                return f"host {listed(culprit.facts['hosts'])} cannot be reached, so nothing is known of {who}"
            if culprit.facts["state"] == "unjoined":
                return f"{who} never joined, and no process of {_verb(count, 'that rank', 'those ranks')} can be seen"
            return f"{who} cannot be seen from here"
        member = self._members[0]
        alike = [each for each in self._members if each.state == member.state]
        who, has = _who(alike), _verb(len(alike), "has", "have")
        if member.state == "stopped":
            return f"{who} {_verb(len(alike), 'is', 'are')} stopped, as by SIGSTOP{_at(self._own_site(culprit))}"
        if member.death:
            return (
                f"{_who([each for each in alike if each.death == member.death])} {member.death}{_at(member.ended_at)}"
            )
        if member.state == "dead":
            return f"{who} {has} died"
        if member.state == "unjoined":
            return f"{who} never joined"
        gone = "left the job" if member.state == "left" else "exited"
        return f"{who} {has} {gone}{_at(member.ended_at)} without making that call"

    def _elsewhere(self, inner: Hang) -> str:
        from ..causes import explain  # which lists this family

        members, thread = self._members, inner.waiters[0]
        absent = "not joined" if members[0].state == "unjoined" else "not got there"
        text = f"{_capital(_who(members))} {_verb(len(members), 'has', 'have')} {absent}"
        if thread.wait:
            own, name = explain(inner)[0], f"Rank {members[0].rank} "
            if own.startswith(name):
                own = ("it " if len(members) == 1 else name.lower()) + own.removeprefix(name)
            return f"{text}: {own}"
        subject = "it" if len(members) == 1 else f"rank {members[0].rank}"
        text += f": {subject} {doing(inner.graph, thread, inner.verdict)}{_at(thread.site)}"
        if inner.verdict == "stalled":
            text += f"; no progress was seen for {duration(self._hang.seconds)}"
        return f"{text}."

    def _own_hint(self) -> str:
        from ..causes import explain

        if self._inner and self._inner.waiters[0].wait:
            return explain(self._inner)[1].hint
        if self._story.in_cycle:
            return f"let {self._culprit_text()} have what it waits for before any rank blocks in the collective."
        site = next(iter(self.sites()), None)
        return f"find out what keeps {self._culprit_text()}{_at(site)}."

    # The lines to read.

    def sites(self) -> list[Site]:
        story = self._story
        expected = [alike[0].op.site for alike in _folded(story.waiters)][:2]
        found: list[Site | None]
        if story.raised:
            found = [story.raised.ended_at]
        elif story.in_cycle:
            firsts = [alike[0] for alike in _folded(story.in_cycle)]
            found = [thread.site for thread in self._outside_collectives()]
            # That a rank might have ended another's wait does not put it at fault.
            if not any(root.kind in _ENDED_BY_ANYONE for root in self._hang.roots):
                found += [waiter.op.site for waiter in firsts]
                found += [waiter.thread.site for waiter in firsts if not waiter.op.group.device]
        elif self._inner:
            found = [*self._inner_sites(self._inner), *(self._own_site(node) for node in story.culprits[1:64])]
        elif self._members:
            found = [self._own_site(node) for node in story.culprits[:64]]
            # A rank that ended in good order may be right, and the call that it is missing from wrong.
            found += expected if story.kind in ("rank-missing", "uneven-batches") else []
        elif story.kind in ("collective-mismatch", "uneven-batches"):
            found = [op.site for ops in story.culprits[0].facts["meeting"].variants for op in ops[:8]]
        else:
            found = []
        sites = [site for site in found if site and site.is_users] or [site for site in expected if site]
        sites = [site for site in sites if site.is_users] or sites
        return list({(site.file, site.line): site for site in sites}.values())[:_MOST_SITES]

    def _inner_sites(self, inner: Hang) -> list[Site]:
        from ..causes import explain

        return explain(inner)[1].sites

    def _own_site(self, culprit: Node) -> Site | None:
        member, thread = culprit.facts["member"], culprit.facts["thread"]
        if member.ended:
            return member.ended_at
        return thread.site if thread else None

    # The chain.

    def _next_shown(self, start: Node, shown: dict[Node, Node]) -> list[int]:
        """The parties that a node waits for, by way of those that the chain leaves out."""
        graph = self._hang.graph
        beyond, seen = graph.blockers(start), {start}
        for node in beyond:
            if node not in shown and node not in seen:
                seen.add(node)
                beyond += graph.blockers(node)
        return list(dict.fromkeys(_party(shown[node], "").id for node in beyond if node in shown))

    def chain(self) -> list[Link]:
        from ..chain import chain_for

        story, links = self._story, []
        at_fault = {waiter.thread for waiter in story.in_cycle}
        mismatch = story.culprits[0].facts.get("meeting") if story.culprits else None
        folded, tagged = _folded(story.waiters), _use_tags(story.waiters)
        shown = {each.thread: alike[0].thread for alike in folded for each in alike}  # by the box that stands for it
        shown |= {node: node for node in (self._outside_collectives() if story.in_cycle else story.culprits[:1])}
        for alike in folded[:_MOST_LINES]:
            first = alike[0]
            blamed = first.thread in at_fault or (first.meeting is mismatch and first.meeting.state == "mismatch")
            parties = [_party(first.thread, ranks_text(each.member.rank for each in alike)), _party(first.node, "")]
            parties[1].name = call_text(first.op)
            links.append(Link(0, _waiting(alike, tagged), _quoted(first.op.site), parties, blamed))
            links[-1].leads_to = self._next_shown(first.node, shown)
            if first.op.group.device and first.thread.site and first.thread.site != first.op.site:
                links.append(Link(1, "it blocks in a later GPU sync", _quoted(first.thread.site)))
            if story.in_cycle and (needed := self._needed(first.node)):
                links.append(Link(1, f"needs {ranks_text(needed)}"))
        if len(folded) > _MOST_LINES:
            links.append(Link(0, "…", omitted=len(folded) - _MOST_LINES))
        if story.in_cycle:
            for thread in self._outside_collectives()[:_MOST_LINES]:
                parties, leads_to = [_party(thread, label(thread))], self._next_shown(thread, shown)
                links.append(Link(2, self._own_wait(thread), _quoted(thread.site), parties, True, leads_to=leads_to))
            return links

        culprit = story.culprits[0]
        parties = [_party(culprit, self._culprit_text())]
        if story.raised:
            return [*links, Link(1, f"rank {story.raised.rank} raised", _quoted(story.raised.ended_at), parties, True)]
        if mismatch and mismatch.state == "mismatch":
            waiting = {waiter.op for waiter in story.waiters}
            for ops in (ops for ops in mismatch.variants[:_MOST_CLAUSES] if waiting.isdisjoint(ops)):
                links.append(Link(0, _called(ops), _quoted(ops[0].site), parties, at_fault=True))
            return links
        if not self._inner:
            site = self._own_site(culprit) if self._members else None
            return [*links, Link(1, self._state(culprit).removesuffix(_at(site)), _quoted(site), parties, True)]
        last = self._last_call()
        text = f"{_who(self._members)} last called {call_text(last)}" if last else f"needs {_who(self._members)}"
        links.append(Link(1, text, _quoted(last.site) if last else None, parties))
        return links + [replace(link, depth=link.depth + 2) for link in chain_for(self._inner)]

    def _needed(self, meeting: Node) -> list[int]:
        return [node.facts["member"].rank for node in self._hang.graph.blockers(meeting) if node.kind == "rank"]

    def _last_call(self) -> Op | None:
        side = self._members[0].groups.get(self._story.waiters[0].op.group.key)
        return side.ops()[-1] if side and side.ops() else None


def _order_hint(in_cycle: list[Waiter]) -> str:
    calls = [(waiter.op.group.key, waiter.member.rank, waiter.op.call) for waiter in in_cycle]
    sent = {(group, rank, call.peer): call.tag for group, rank, call in calls if call.kind == "send"}
    for group, rank, call in calls:
        tag = sent.get((group, call.peer or 0, rank), call.tag)
        if call.kind == "recv" and call.tag not in (ANY, tag):
            tags = f"rank {call.peer} sends with tag {tag}, and rank {rank} expects tag {call.tag}"
            return f"give the send and its recv the same tag: {tags}."
    hint = "make the ranks reach these calls in the same order, across all groups."
    if any(call.lane for _, _, call in calls):
        hint += " Pair each send with a recv that is posted at the same time, or make one of them asynchronous."
    return hint


def _called(ops: list[Op]) -> str:
    return f"{ranks_text(op.group.member.rank for op in ops)} called {call_text(ops[0])}"


def _difference(variants: list[list[Op]]) -> str:
    calls = [ops[0].call for ops in variants]
    aspects = [("order", "kind"), ("root", "peer"), ("shape", "elements"), ("dtype", "dtype")]
    differing = [word for word, name in aspects if len({getattr(call, name) for call in calls}) > 1]
    clauses = [_called(ops) + _at(ops[0].site) for ops in variants[:_MOST_CLAUSES]]
    clauses += [f"{len(variants) - _MOST_CLAUSES} more"] if len(variants) > _MOST_CLAUSES else []
    what = "order" if "order" in differing else listed(differing)
    return f"the ranks' collectives do not match in {what}: {'; '.join(clauses)}"


def _disagreement(members: list[Member]) -> str:
    sizes: dict[int, list[int]] = {}
    for member in members:
        sizes.setdefault(member.size, []).append(member.rank)
    if len(sizes) > 1:
        claims = [f"{size} for {ranks_text(ranks)}" for size, ranks in sorted(sizes.items())]
        return f"the world size differs: it is {listed(claims)}"
    claimed = Counter(member.rank for member in members)
    twice = ranks_text(rank for rank, count in claimed.items() if count > 1)
    nobody = [rank for rank in range(members[0].size) if rank not in claimed]
    return f"more than one process claims to be {twice}" + (f", and none {ranks_text(nobody)}" if nobody else "")


def _quoted(site: Site | None) -> Site | None:
    return site and site.quoted()


def _party(node: Node, name: str) -> Party:
    # Apart from the ids of a rank's own chain, which count up from 0, and small enough for any JSON reader.
    return Party(2**20 + node.id % 2**31, "collective" if node.kind == "meeting" else "rank", name, node.pid)
