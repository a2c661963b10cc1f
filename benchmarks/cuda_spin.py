"""What changes in a job's memory while it spins in one CUDA sync, and while it loops over many. Needs a GPU and CuPy.

The watcher tells the two apart by these traces, so run this to check a new driver.
"""

from __future__ import annotations

import subprocess
import sys
import time

from hangsafe_watchdog import procfs, stacks
from hangsafe_watchdog.outside import memory, spins
from hangsafe_watchdog.outside.files import OpenFiles
from hangsafe_watchdog.outside.processes import Observed
from hangsafe_watchdog.procfs import Process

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


def changing_mappings(pid: int) -> None:
    rows = [line.split() for line in procfs.read(pid, "maps").splitlines() if line.split()[1].startswith("rw")]
    ends = [[int(part, 16) for part in row[0].split("-")] for row in rows]
    spans = [(start, end, " ".join([row[1], *row[5:]])) for (start, end), row in zip(ends, rows, strict=True)]
    spans = [span for span in spans if span[1] - span[0] <= 64 << 20 and "uvm" not in span[2]]
    reads = [[memory.read(pid, start, end - start) for start, end, _ in spans]]
    for _ in range(2):
        time.sleep(0.3)
        reads.append([memory.read(pid, start, end - start) for start, end, _ in spans])
    for (start, end, name), first, second, third in zip(spans, *reads, strict=True):
        if first != second or second != third or name.startswith("rw-s") or "libcuda" in name:
            changed = [sorted(spins.changed_words(*pair)) for pair in ((first, second), (second, third))]
            shown = [f"{len(words)} at {words[:6]}" for words in changed]
            print(f"  {start:x} {name}: read {len(first)} of {end - start} bytes, words changed: {shown}")


def measure(pid: int) -> None:
    process = Process.find(pid)
    assert process
    observed = Observed(process, stall_after=3)
    thread = observed.thread(pid, time.monotonic())
    spin = spins.Spin(observed, thread, time.monotonic())
    data, stack = spins.regions(thread)
    before: list[bytes] = []
    rows = []
    for _ in range(SAMPLES):
        time.sleep(INTERVAL_S)
        after = [b"".join(memory.read(pid, a, b - a) for a, b in spans) for spans in (data, [stack])]
        changed = [len(spins.changed_words(*pair)) for pair in zip(before, after, strict=False)]
        observed.sample(time.monotonic(), OpenFiles())
        spin.check(time.monotonic())
        rows.append(f"{changed} {thread.call.kind}{'' if thread.busy else ' (idle)'}")
        before = after
    print(f"  bytes read of [interpreter, stack]: {[len(each) for each in before]}")
    print(f"  words changed, and the call seen: {'; '.join(rows[1:])}")
    for found in stacks.native_stacks(process)[:1]:
        print(f"  thread {found.threads[0].tid} of {pid}: {[frame.function for frame in found.frames]}")


def main() -> None:
    for kernel_seconds in 20, 0.2, 0.0002:
        print(f"kernels of {kernel_seconds} s")
        with subprocess.Popen([sys.executable, "-c", JOB, str(kernel_seconds)], stdout=subprocess.PIPE) as job:
            try:
                assert job.stdout and job.stdout.readline()
                measure(job.pid)
                changing_mappings(job.pid)
            finally:
                job.kill()


if __name__ == "__main__":
    main()
