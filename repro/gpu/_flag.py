"""A flag in host memory, and a one-thread kernel that waits for it. The kernel gives up after LIMIT_S."""

import ctypes

import cupy
import numpy

import hangsafe as hs

LIMIT_S = 25
_SOURCE = """
__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void wait_for_flag(volatile unsigned* flag, double seconds) {
  unsigned long long start = nanoseconds();
  while (!*flag && nanoseconds() - start < seconds * 1e9) __nanosleep(10000);
}
"""


class Flag:
    def __init__(self):
        self.kernel = cupy.RawKernel(_SOURCE, "wait_for_flag")
        self._memory = cupy.cuda.alloc_pinned_memory(4)
        self.address = self._memory.ptr
        self._word = ctypes.c_uint32.from_address(self.address)
        self.set()

    def set(self):
        self._word.value = 1

    def clear(self):
        self._word.value = 0

    def arguments(self, seconds=LIMIT_S):
        return numpy.uint64(self.address), numpy.float64(seconds)

    def launch_waiting_kernel(self, seconds=LIMIT_S):
        self.kernel((1,), (1,), self.arguments(seconds))


def setting_up():
    """Many processes may be starting on one card, and the cases' threshold is only two seconds."""
    return hs.expect_wait("set-up", seconds=LIMIT_S)


def warm_up():
    """A tensor and a clear flag. Every kernel that the cases use is loaded, since loading one waits for the rest."""
    with setting_up():
        x = hs.zeros(4, device="cuda")
        flag = Flag()
        for _ in range(2):
            with hs.cuda.op("warm up"):
                flag.launch_waiting_kernel()
            x.add_(1)
            x.sum().item()
    flag.clear()
    return x, flag
