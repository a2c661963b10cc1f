"""A Triton kernel takes a lock and leaves it set, so its next launch spins. PyTorch syncs two lines later."""

# repro expect: stalled stream-stalled
# repro needs: gpu, torch, triton
# repro says: kernel "count_once"

import signal

import torch
import triton
import triton.language as tl


@triton.jit
def count_once(mutex, count):
    while tl.atomic_xchg(mutex, 1) != 0:
        pass
    tl.atomic_add(count, 1)


mutex, count = torch.zeros(2, 4, dtype=torch.int32, device="cuda")
signal.alarm(25)
for _ in range(2):
    count_once[(1,)](mutex, count)  # blamed
    doubled = count + count
    print(doubled.tolist())
