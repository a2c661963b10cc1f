"""Rank 1 is stopped by a signal."""

# repro expect: stalled rank-stopped
# repro needs: mpi4py
# repro ranks: mpiexec 2
# repro says: Rank 1
# repro says: SIGSTOP

import os
import signal

import hangsafe as hs

hs.dist.init()
hs.dist.barrier()
if hs.dist.get_rank() == 1:
    os.kill(os.getpid(), signal.SIGSTOP)  # blamed
hs.dist.all_reduce(hs.ones(4))
