"""Rank 0 has a batch fewer, and goes on to the end of the epoch."""

# repro expect: deadlock uneven-batches
# repro needs: mpi4py
# repro ranks: mpiexec 2
# repro says: rank 0
# repro says: rank 1

from mpi4py import MPI

comm = MPI.COMM_WORLD
for loss in range(5 + comm.rank):
    comm.allgather(loss)  # blamed
comm.barrier()  # blamed
