"""Some rank is always inside an all-reduce, and they keep finishing."""

# repro expect: healthy
# repro needs: mpi4py
# repro ranks: mpiexec 2

import time

import hangsafe as hs

hs.dist.init()
for step in range(30):
    if step % 2 == hs.dist.get_rank():
        time.sleep(0.1)
    hs.dist.all_reduce(hs.ones(1 << 16))
