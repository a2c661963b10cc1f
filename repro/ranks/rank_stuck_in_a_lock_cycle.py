"""Rank 1 deadlocks with its own thread, so rank 0 waits for it."""

# repro expect: deadlock rank-stuck
# repro needs: mpi4py
# repro ranks: mpiexec 2
# repro says: Rank 1
# repro says: all_reduce

import threading

import hangsafe as hs

hs.dist.init()
stats = threading.Lock()


def log():
    with stats:  # blamed
        pass


hs.dist.barrier()
if hs.dist.get_rank() == 1:
    with stats:
        logger = threading.Thread(target=log)
        logger.start()
        logger.join()  # blamed
hs.dist.all_reduce(hs.ones(4))
