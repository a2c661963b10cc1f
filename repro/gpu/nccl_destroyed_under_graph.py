"""The process group is destroyed while a CUDA graph still holds one of its collectives."""

# repro expect: stalled communicator-in-graph
# repro needs: gpu, torch
# repro ranks: torchrun 2
# repro stall-after: 3

import torch
import torch.distributed as dist
from _two_ranks import end_soon

dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
gradients, graph = torch.ones(256, device="cuda"), torch.cuda.CUDAGraph()
dist.all_reduce(gradients)
torch.cuda.synchronize()
end_soon()
with torch.cuda.graph(graph):
    dist.all_reduce(gradients)  # blamed
graph.replay()
torch.cuda.synchronize()
dist.destroy_process_group()  # blamed
