"""How much CPU a thread uses while it waits for a GPU, and how long a sync of an idle stream takes."""

from __future__ import annotations

import statistics
import time

import cupy
import numpy as np

import hangsafe as hs

SECONDS = 4.0
SPIN = """extern "C" __global__ void spin(double seconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < seconds * 1e9);
}"""


def main() -> None:
    x, latencies = hs.ones((), device="cuda"), []
    for _ in range(1000):
        start = time.perf_counter()
        x.item()
        latencies.append(time.perf_counter() - start)
    with hs.cuda.op("spin"):
        cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.float64(SECONDS),))
    clocks = time.perf_counter, time.thread_time, time.process_time
    before = [clock() for clock in clocks]
    hs.cuda.synchronize()
    wall, thread, process = (clock() - start for clock, start in zip(clocks, before, strict=True))
    print(f"{hs.cuda.get_device_name()}: .item() on an idle stream takes {statistics.median(latencies) * 1e6:.0f} us")
    print(f"waiting {wall:.1f} s: the thread used {thread / wall:.2%} of a core, and the process {process / wall:.2%}")


if __name__ == "__main__":
    main()
