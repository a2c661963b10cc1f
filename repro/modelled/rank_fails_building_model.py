"""One rank fails while building its model, and the other waits for it.

The failed rank does not end either: MPI's exit handler waits for the rank that is waiting for its weights. The report
shows the unknown argument. The hang is the hazard behind it, which was never confirmed.
"""

# repro expect: deadlock rank-dead
# repro needs: mpi4py
# repro ranks: mpiexec 2
# repro says: Rank 1 died of TypeError
# repro modelled-on: apache/mxnet 14047

from mpi4py import MPI

world = MPI.COMM_WORLD


def build_model(layers, dtype="float32"):
    return bytearray(layers)


options = {"data_layout": "NHWC"} if world.rank == 1 else {}
weights = build_model(50, **options)  # blamed
world.Bcast(weights, root=1)
