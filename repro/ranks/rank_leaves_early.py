"""Only rank 0 calls a barrier, and rank 1 exits."""

# repro expect: deadlock rank-missing
# repro needs: mpi4py
# repro ranks: mpiexec 2
# repro says: Rank 1
# repro says: barrier

from mpi4py import MPI

comm = MPI.COMM_WORLD
if comm.rank == 0:
    comm.barrier()  # blamed
