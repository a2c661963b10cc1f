"""A kernel does not end, and the sync behind it never returns.

The report's own cause was never confirmed.
"""

# repro expect: stalled stream-stalled
# repro needs: gpu
# repro says: "search"
# repro modelled-on: davisking/dlib 1513

from _flag import warm_up

import hangsafe as hs

x, converged = warm_up()
with hs.cuda.op("search", writes=[x]):  # blamed
    converged.launch_waiting_kernel()
print(x.sum().item())
