"""An all_reduce in a CUDA graph, which one rank stops replaying. NCCL tells nobody of a replay."""

# repro expect: stalled rank-stuck
# repro needs: gpu, torch
# repro ranks: torchrun 2
# repro stall-after: 3
# repro says: all_reduce #3
# repro says: Rank 1 has not got there

import threading

import torch
import torch.distributed as dist
from _two_ranks import end_soon, rank

dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
gradients, graph = torch.ones(256, device="cuda"), torch.cuda.CUDAGraph()
dist.all_reduce(gradients)
torch.cuda.synchronize()
end_soon()
with torch.cuda.graph(graph):
    dist.all_reduce(gradients)
for step in range(4):
    if (rank, step) == (1, 2):
        threading.Event().wait()  # blamed
    graph.replay()
    gradients.cpu()
