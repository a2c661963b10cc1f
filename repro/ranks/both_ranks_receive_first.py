"""Each rank receives before it sends."""

# repro expect: deadlock collective-order
# repro needs: mpi4py
# repro ranks: mpiexec 2
# repro says: recv from rank 0
# repro says: recv from rank 1

from mpi4py import MPI

comm = MPI.COMM_WORLD
other = 1 - comm.rank
edge = comm.recv(source=other)  # blamed
comm.send(edge, dest=other)
