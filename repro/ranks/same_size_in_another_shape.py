"""One rank reduces a matrix, and the other the same values flat."""

# repro expect: healthy
# repro needs: mpi4py
# repro ranks: mpiexec 2

import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
gradients = np.ones((2, 4) if comm.rank else 8, np.float32)
request = comm.Iallreduce(MPI.IN_PLACE, gradients)
time.sleep(2.5)
request.Wait()
