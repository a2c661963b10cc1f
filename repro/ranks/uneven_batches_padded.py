"""Rank 0 has a batch fewer, and pads with an empty one."""

# repro expect: healthy
# repro needs: mpi4py
# repro ranks: mpiexec 2

import time

import hangsafe as hs

hs.dist.init()
for step in range(3):
    has_batch = step < 2 + hs.dist.get_rank()
    time.sleep(1 if has_batch else 0)
    hs.dist.all_reduce(hs.ones(4) * has_batch)
hs.dist.barrier()
