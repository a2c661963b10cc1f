"""One sync outlasts the threshold while kernels keep finishing."""

# repro expect: healthy
# repro needs: gpu

from _flag import warm_up

import hangsafe as hs

x, never_set = warm_up()
for _ in range(30):
    with hs.cuda.op("layer", writes=[x]):
        never_set.launch_waiting_kernel(seconds=0.1)
print(x.sum().item())
