"""Each rank waits for the other in a different group."""

# repro expect: deadlock collective-order
# repro needs: mpi4py
# repro ranks: mpiexec 2
# repro says: Rank 0
# repro says: rank 1

from mpi4py import MPI

gradients, metrics = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
if gradients.rank == 0:
    gradients.barrier()  # blamed
    metrics.barrier()
else:
    metrics.barrier()  # blamed
    gradients.barrier()
