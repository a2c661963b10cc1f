"""Both ranks are in one all-reduce, and the link between them is cut."""

# repro expect: stalled network-stalled
# repro needs: torch
# repro says: network

import multiprocessing
import os
import socket

import _forked
import torch
import torch.distributed as dist

both = multiprocessing.get_context("fork").Barrier(2)
kept = []


def sockets():
    links = {int(name): os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}
    return {number for number, link in links.items() if "socket:" in link}


def cut(number):
    """What is written to it from now on goes nowhere, and the other end is not told."""
    near, far = socket.socketpair()
    kept.extend([os.dup(number), near, far])
    os.dup2(near.fileno(), number)


def train(rank, meet):
    before = sockets()
    dist.init_process_group(**meet)
    dist.barrier()
    both.wait()
    for number in sockets() - before:
        cut(number)
    both.wait()
    dist.all_reduce(torch.ones(4))  # blamed


_forked.run(train)
