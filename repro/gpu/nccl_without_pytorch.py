"""Two ranks call NCCL through CuPy, as a server with its own binding would, and disagree on the next collective."""

# repro expect: stalled collective-mismatch
# repro needs: gpu
# repro ranks: torchrun 2
# repro stall-after: 3
# repro says: all_reduce
# repro says: all_gather

import pickle

import cupy
from _two_ranks import end_soon, from_rank_0, rank
from cupy.cuda import nccl

values = cupy.ones(1 << 21, "float32")
address, count = values.data.ptr, values.size // 2
communicator = nccl.NcclCommunicator(2, pickle.loads(from_rank_0(lambda: pickle.dumps(nccl.get_unique_id()))), rank)
communicator.allReduce(address, address, count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
values.get()
end_soon()
if rank == 0:
    communicator.allReduce(address, address, count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)  # blamed
else:
    communicator.allGather(address + 4 * count, address, count // 64, nccl.NCCL_FLOAT32, 0)  # blamed
values.get()
