"""Rank 1 waits for data that never comes, so rank 0 waits for it."""

# repro expect: stalled rank-stuck
# repro needs: mpi4py
# repro ranks: mpiexec 2
# repro says: Rank 1
# repro says: all_reduce

import queue

import hangsafe as hs

hs.dist.init()
batches = queue.Queue()
for step in range(5):
    if step == 3 and hs.dist.get_rank() == 1:
        batches.get()  # blamed
    hs.dist.all_reduce(hs.ones(4))
