"""The ranks start two collectives in opposite orders, and wait later."""

# repro expect: healthy
# repro needs: mpi4py
# repro ranks: mpiexec 2

import time

from mpi4py import MPI

gradients, metrics = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
first, second = (gradients, metrics) if gradients.rank == 0 else (metrics, gradients)
requests = [first.Ibarrier()]
time.sleep(3)
requests.append(second.Ibarrier())
MPI.Request.Waitall(requests)
