"""Who is at fault in a hang, and which of their lines to read."""

from __future__ import annotations

from .graph import Node
from .hang import Hang
from .sites import Site
from .vocabulary import relation

MAX_SITES = 6
_BATCHES = ("batch", "torch-batch")


def at_fault(hang: Hang) -> list[Node]:
    """The roots, then the ops that they are running and the locks that they hold."""
    roots = set(hang.roots)
    sharing = [
        node
        for node in hang.reached
        if node not in roots
        and any(blocker in roots and relation(node, blocker).shares_blame for blocker in hang.graph.blockers(node))
    ]
    spared = batch_takers(hang)
    return [*(root for root in hang.roots if root not in spared), *sharing]


def batch_takers(hang: Hang) -> list[Node]:
    """Threads that merely wait for a loader's batch, and are in the cycle only by a guess that they serve a worker."""
    blockers = hang.graph.blockers
    takers = [root for root in hang.roots if root.wait and any(each.kind in _BATCHES for each in blockers(root))]
    if not takers or not hang.is_cycle:
        return []
    needed = {each for root in hang.roots if not root.is_guess for each in blockers(root)}
    return [taker for taker in takers if taker not in needed]


def sites_for(hang: Hang) -> list[Site]:
    """The lines of those at fault. If they have none in the user's code, the nearest waiter's."""
    culprits = at_fault(hang)
    # Threads first: where they wait says more than where their ops were pushed.
    blamed = [node.site for node in sorted(culprits, key=lambda node: node.kind != "thread")]
    if not hang.is_cycle:
        # In a cycle every party has a line at which it waits, and where it took its locks would only add noise.
        roots = set(hang.roots)
        blamed += [
            node.taken_at(holder) for node in culprits for holder in hang.graph.blockers(node) if holder in roots
        ]
    sites = [site for site in blamed if site and site.is_users]
    if not sites:
        behind = _sites_behind(hang, hang.roots[0])
        # A job that is installed as a package has no line that looks like a user's.
        sites = ([site for site in behind if site.is_users] or [*filter(None, blamed), *behind])[:1]
    by_line = {(site.file, site.line): site for site in sites}
    return list(by_line.values())[:MAX_SITES]


def _sites_behind(hang: Hang, root: Node) -> list[Site]:
    sites = []
    node: Node | None = root
    while node:
        if node.site:
            sites.append(node.site)
        node = hang.reached[node]
    return sites
