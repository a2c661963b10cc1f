"""The ranks start all-reduces of different shapes."""

# repro expect: deadlock collective-mismatch
# repro needs: mpi4py
# repro ranks: mpiexec 3
# repro says: rank 0
# repro says: shape

import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
gradients = np.ones(1 << 18 if comm.rank else 1 << 19, np.float32)
if comm.rank == 1:
    time.sleep(50)  # Once every rank is there, the library may fail, hang or mix up the data.
comm.Allreduce(MPI.IN_PLACE, gradients)  # blamed
