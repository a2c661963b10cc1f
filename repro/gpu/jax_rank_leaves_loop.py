"""One JAX process stops short of a sum over both. The other is in no CUDA call while it waits for the result."""

# repro expect: stalled rank-stuck
# repro needs: gpu, jax
# repro ranks: torchrun 2
# repro stall-after: 3
# repro env: XLA_PYTHON_CLIENT_PREALLOCATE=false
# repro says: Rank 1 has not got there
# repro modelled-on: https://github.com/jax-ml/jax/issues/38503

import socket
import threading

import jax
from _two_ranks import end_soon, from_rank_0, rank


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}".encode()


address = from_rank_0(free_address).decode()
jax.distributed.initialize(
    address, 2, rank, local_device_ids=[0], coordinator_bind_address=address, cluster_detection_method="deactivate"
)
average = jax.pmap(lambda gradient: jax.lax.pmean(gradient, "ranks"), axis_name="ranks")
gradient = jax.numpy.ones((1, 8))
for step in range(4):
    if (rank, step) == (1, 2):
        threading.Event().wait()  # blamed
    gradient = average(gradient).block_until_ready()
    end_soon()
