"""Causes and words, in one module for each family of waits.

A family may define `CAUSES`, which are tried before the general ones, and rows for any of `vocabulary`'s tables.
"""

from __future__ import annotations

from .. import vocabulary
from ..rule import Rule
from . import agent, data, dist, gpu, outside, ranks, work

# The more that a family knows about a hang, the earlier it is asked.
FAMILIES = [ranks, dist, data, gpu, work, agent, outside]

CAUSES: list[Rule] = [work.STEPS_STOPPED]
for _family in FAMILIES:
    CAUSES += getattr(_family, "CAUSES", [])
    for _table in ("LABELS", "UNNAMED", "RELATIONS", "WAITS", "DOINGS"):
        getattr(vocabulary, _table).update(getattr(_family, _table, {}))
