"""Rank 1 is slow to reach the rendezvous."""

# repro expect: healthy
# repro needs: torch

import time

import _forked
import torch.distributed as dist


def train(rank, meet):
    if rank == 1:
        time.sleep(3)
    dist.init_process_group(**meet)
    dist.barrier()
    dist.destroy_process_group()


_forked.run(train)
