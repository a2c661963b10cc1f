"""One kernel of a replayed CUDA graph does not end."""

# repro expect: stalled stream-stalled
# repro needs: gpu
# repro says: "search"
# repro says: replay of step

from _flag import setting_up, warm_up

import hangsafe as hs

x, converged = warm_up()


@hs.capture
def step(x):
    y = x * 2
    with hs.cuda.op("search", writes=[y]):  # blamed
        converged.launch_waiting_kernel()
    return y.sum()


converged.set()
with setting_up():
    for _ in range(3):
        step(x).item()
converged.clear()
print(step(x).item())
