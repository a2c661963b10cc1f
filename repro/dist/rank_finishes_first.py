"""One rank reaches its exit while the other evaluates alone."""

# repro expect: healthy
# repro needs: mpi4py
# repro ranks: mpiexec 2

import time

import hangsafe as hs
from hangsafe import nn

hs.dist.init()
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
model(hs.randn(8, 4)).sum().backward()
if hs.dist.get_rank() == 0:
    model.eval()
    for _ in range(40):
        model(hs.randn(8, 4))
        time.sleep(0.1)
