"""Two ranks call a barrier and an all-gather in opposite orders."""

# repro expect: deadlock collective-mismatch
# repro needs: mpi4py
# repro ranks: mpiexec 2
# repro says: rank 0
# repro says: rank 1
# repro says: order

from mpi4py import MPI

comm = MPI.COMM_WORLD
if comm.rank == 0:
    comm.barrier()  # blamed
    comm.allgather(1)
else:
    comm.allgather(1)  # blamed
    comm.barrier()
