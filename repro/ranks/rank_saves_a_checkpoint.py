"""Rank 1 waits at a barrier while rank 0 writes a checkpoint."""

# repro expect: healthy
# repro needs: mpi4py
# repro ranks: mpiexec 2

import time

import hangsafe as hs

hs.dist.init()
if hs.dist.get_rank() == 0:
    with open("checkpoint", "wb", buffering=0) as file:
        for _ in range(35):
            file.write(bytes(1 << 16))
            time.sleep(0.1)
hs.dist.barrier()
