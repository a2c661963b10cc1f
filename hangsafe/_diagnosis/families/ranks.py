"""Causes and words for collectives among ranks and hosts."""

from __future__ import annotations

from ..hang import Hang
from ..ranks.story import story_of
from ..ranks.telling import Teller
from ..rule import IF_EXPECTED, START_THE_LISTENER, Rule
from ..vocabulary import Relation

_HINTS = {
    "collective-mismatch": "make every rank call the same collectives, in the same order and with the same shapes. "
    "Look for a branch on the rank, or on data, before {site}.",
    "collective-order": "{order_hint}{new_group}",
    "uneven-batches": "{uneven_hint}",
    "rank-raised": "fix the error at {site}, and make no collective call while cleaning up after one.",
    "nobody-listens": START_THE_LISTENER + " Under torchrun, TORCHELASTIC_USE_AGENT_STORE makes every rank a client.",
    "rank-missing": "make {who} call it too, or take it out of the branch that only some ranks run.",
    "rank-dead": "{death_hint}",
    "rank-stopped": "continue {who} with `kill -CONT`, and find out what stopped it.",
    "rank-never-joined": "check that {who} was started and gets as far as joining, with the same address, port and "
    "world size as the others.",
    "ranks-inconsistent": "give every process the same address, port and world size, and a rank of its own.",
    "rank-stuck": "{own_hint}",
    "rank-late": "let {who} catch up." + IF_EXPECTED,
    "rank-unwatched": "to see the ranks on other hosts, run a watcher on each and name them with --peers.",
    "host-unreachable": "check the network to that host, that it is up, and that its watcher is running.",
    "network-stalled": "check the links, firewalls and interface settings between the ranks, such as "
    "NCCL_SOCKET_IFNAME. On a GPU, a kernel before the collective that never ends looks the same.{new_group}",
    "collective-slow": "let it finish." + IF_EXPECTED,
}


def _teller(hang: Hang) -> Teller:
    story = story_of(hang)
    assert story
    return Teller(hang, story)


def _rule(kind: str, hint: str) -> Rule:
    return Rule(
        kind,
        lambda hang: (story := story_of(hang)) is not None and story.kind == kind,
        "{fault}",
        hint,
        words=lambda hang: _teller(hang).words(),
        sites=lambda hang: _teller(hang).sites(),
        chain=lambda hang: _teller(hang).chain(),
    )


CAUSES = [_rule(kind, hint) for kind, hint in _HINTS.items()]
LABELS = {"rank": "rank {name}", "collective": "{name}", "torch-batch": "batch {name} of a DataLoader"}
RELATIONS = {("torch-batch", "thread"): Relation("owed by", clause=True)}
