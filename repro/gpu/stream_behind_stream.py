"""A thread reads a tensor that another thread's stuck kernel writes."""

# repro expect: stalled stream-stalled
# repro needs: gpu
# repro says: "decode"
# repro says: stream 1

import threading

from _flag import setting_up, warm_up

import hangsafe as hs

x, decoded = warm_up()


def decode():
    with setting_up():
        hs.cuda.synchronize()  # this thread's first use of the GPU makes its stream
    with hs.cuda.op("decode", writes=[x]):  # blamed
        decoded.launch_waiting_kernel()


decoder = threading.Thread(target=decode)
with setting_up():
    decoder.start()
    decoder.join()
print(x.sum().item())
