"""A sync keeps the GIL, which the stream's host callback needs.

`ctypes.PyDLL` calls as an extension does that forgets to release the GIL.
"""

# repro expect: stalled callback-needs-gil
# repro needs: gpu
# repro says: GIL
# repro says: "log loss"

import ctypes
import signal
import sys

import cupy
from _flag import LIMIT_S, warm_up

import hangsafe as hs

synchronize = ctypes.PyDLL("libcuda.so.1").cuStreamSynchronize
synchronize.argtypes = [ctypes.c_void_p]

x, syncing = warm_up()
signal.alarm(LIMIT_S)  # ends the process with no need of the GIL
sys.setswitchinterval(0.25)  # so that the callback cannot force a switch between the last two lines
with hs.cuda.op("step"):
    syncing.launch_waiting_kernel()  # holds the callback back until this thread has the GIL for good
hs.cuda.callback(lambda: print("step done"), name="log loss")  # blamed
with hs.cuda.op("extension sync"):  # blamed
    stream = cupy.cuda.get_current_stream().ptr
    syncing.set()
    synchronize(stream)
