"""Rank 1 hangs before it reaches the rendezvous."""

# repro expect: stalled rank-never-joined
# repro needs: torch
# repro says: Rank 1

import threading

import _forked
import torch.distributed as dist


def train(rank, meet):
    if rank == 1:
        threading.Event().wait()  # blamed
    dist.init_process_group(**meet)


_forked.run(train)
