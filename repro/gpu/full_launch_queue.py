"""Launches fill the queue behind a kernel that waits for the host.

The kernel waits for the host, and the host would release it on the next line.
"""

# repro expect: stalled driver-blocked
# repro needs: gpu
# repro says: "consume"
# repro says: launch queue

from _flag import warm_up

import hangsafe as hs

x, produced = warm_up()
with hs.cuda.op("consume"):  # blamed
    produced.launch_waiting_kernel()
for _ in range(100_000):
    x.add_(1)  # blamed
produced.set()
