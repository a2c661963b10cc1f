"""Freeing GPU memory waits for a kernel that waits for the host.

The kernel waits for the host, and the host would release it on the next line.
"""

# repro expect: stalled driver-blocked
# repro needs: gpu
# repro says: "consume"
# repro says: free workspace

import cupy
from _flag import warm_up

import hangsafe as hs

x, produced = warm_up()
workspace = cupy.cuda.runtime.malloc(1 << 20)
with hs.cuda.op("consume"):  # blamed
    produced.launch_waiting_kernel()
with hs.cuda.op("free workspace"):  # blamed
    cupy.cuda.runtime.free(workspace)
produced.set()
