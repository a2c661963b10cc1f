"""A copy to pageable memory waits for a kernel that waits for the host.

The kernel waits for the host, and the host would release it on the next line.
"""

# repro expect: stalled driver-blocked
# repro needs: gpu
# repro says: "consume"
# repro says: download

from _flag import warm_up

import hangsafe as hs

x, produced = warm_up()
with hs.cuda.op("consume"):  # blamed
    produced.launch_waiting_kernel()
with hs.cuda.op("download", reads=[x]) as (array,):  # blamed
    array.get()
produced.set()
