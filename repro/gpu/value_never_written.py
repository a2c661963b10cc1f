"""A stream waits on a value that nobody writes.

No kernel is running, so the GPU looks idle. The report's own cause was never confirmed.
"""

# repro expect: stalled stream-stalled
# repro needs: gpu
# repro says: "wait for input"
# repro modelled-on: davisking/dlib 1513

import ctypes
import signal

import cupy
from _flag import LIMIT_S, warm_up

import hangsafe as hs

AT_LEAST = 0  # CU_STREAM_WAIT_VALUE_GEQ
wait_for_value = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
wait_for_value.argtypes = [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint]

x, input_ready = warm_up()
signal.signal(signal.SIGALRM, lambda *_: input_ready.set())
signal.alarm(LIMIT_S)  # so that the stream is not stuck for good
with hs.cuda.op("wait for input", writes=[x]):  # blamed
    if status := wait_for_value(cupy.cuda.get_current_stream().ptr, input_ready.address, 1, AT_LEAST):
        raise RuntimeError(f"cuStreamWaitValue32 failed with {status}")
print(x.sum().item())
