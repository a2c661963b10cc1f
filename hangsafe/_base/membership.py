"""This process's place among the ranks, for code that must not load `hangsafe.dist` in a job that does not use it."""

from __future__ import annotations

import sys


def rank_and_size() -> tuple[int, int]:
    dist = sys.modules.get("hangsafe.dist")
    if dist is None or not dist.is_initialized():
        return 0, 1
    return dist.get_rank(), dist.get_world_size()
