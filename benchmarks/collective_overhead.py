"""What recording adds to one PyTorch collective: the CPU time of a one-rank gloo all-reduce, watched and not.

python benchmarks/collective_overhead.py
"""

from __future__ import annotations

import time

import torch
import torch.distributed as dist

import hangsafe as hs

CALLS = 2000
ROUNDS = 5


def microseconds_per_call() -> float:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    values, rounds = torch.ones(4), []
    for _ in range(ROUNDS):
        began = time.thread_time()
        for _ in range(CALLS):
            dist.all_reduce(values)
        rounds.append(time.thread_time() - began)
    dist.destroy_process_group()
    return min(rounds) / CALLS * 1e6


if __name__ == "__main__":
    plain = microseconds_per_call()
    hs.watch()
    print(f"all_reduce: {plain:.0f} µs unwatched, {microseconds_per_call():.0f} µs watched")
