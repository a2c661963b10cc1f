"""Rank 1 has exited while rank 0 still works, and owes nothing."""

# repro expect: healthy
# repro needs: mpi4py
# repro ranks: mpiexec 2

import time

import hangsafe as hs

hs.dist.init()
hs.dist.barrier()
if hs.dist.get_rank() == 0:
    time.sleep(3)
