"""Rank 1 is killed, and its loader's process keeps its sockets open."""

# repro expect: deadlock rank-dead
# repro needs: torch
# repro says: Rank 1

import os
import signal
import time

import _forked
import torch
import torch.distributed as dist


def train(rank, meet):
    dist.init_process_group(**meet)
    dist.barrier()
    if rank == 1:
        if os.fork() == 0:
            time.sleep(60)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(4))  # blamed


_forked.run(train)
