"""How the watcher sees a job that spins in one CUDA sync, and ones that loop over many. Needs a GPU and CuPy.

Only those with 20 s kernels should come to be seen in a CUDA call. Run this to check a new driver or host. A stuck job
that stays `running` has driver memory that changes, or stacks that show no CUDA call; its second line says which.
"""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from hangsafe_watchdog.evidence.outside import spins
from hangsafe_watchdog.evidence.outside.files import OpenFiles
from hangsafe_watchdog.evidence.outside.processes import Observed
from hangsafe_watchdog.evidence.procfs import Process

JOB = '''
import sys, cupy
kernel = cupy.RawKernel("""extern "C" __global__ void take(unsigned long long ns) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < ns);
}""", "take")
kernel.compile()
stream = cupy.cuda.Stream()
with stream:
    stream.begin_capture()
    kernel((1,), (1,), (cupy.uint64(float(sys.argv[1]) * 1e9),))
    graph = stream.end_capture()
def loop():
    print(flush=True)
    while True:
        graph.launch(stream)
        stream.synchronize()
loop()
'''
SAMPLES, INTERVAL_S = 14, 0.25


def measure(pid: int) -> None:
    process = Process.find(pid)
    assert process
    observed = Observed(process, stall_after=3)
    thread = observed.thread(pid)
    spin = spins.Spin(observed, thread, time.monotonic())
    seen, began = [], time.process_time()
    for _ in range(SAMPLES):
        time.sleep(INTERVAL_S)
        observed.read(time.monotonic(), OpenFiles())
        spin.check(time.monotonic())
        seen.append(thread.call.name or thread.call.kind)
    milliseconds = (time.process_time() - began) * 1000 / SAMPLES
    print(f"  {observed.gpu.size / 1e6:.0f} MB watched, {milliseconds:.1f} ms a check: {', '.join(seen)}")
    still_for = time.monotonic() - observed.gpu.changed_at
    print(f"  still for {still_for:.1f} s; its stacks show {spin._cuda_call()!r}")


@contextlib.contextmanager
def running(kernel_seconds: float) -> Iterator[int]:
    with subprocess.Popen([sys.executable, "-c", JOB, str(kernel_seconds)], stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout and job.stdout.readline()
            yield job.pid
        finally:
            job.kill()


def main() -> None:
    print("clock:", Path("/sys/devices/system/clocksource/clocksource0/current_clocksource").read_text().strip())
    for kernel_seconds in 20, 0.2, 0.0002:
        print(f"kernels of {kernel_seconds} s")
        with running(kernel_seconds) as pid:
            measure(pid)
    print("kernels of 20 s, beside another process that keeps the GPU busy")
    with running(0.01), running(20) as pid:
        measure(pid)


if __name__ == "__main__":
    main()
