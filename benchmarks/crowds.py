"""The watcher among thousands of threads, children and tasks. Exits with 1 if a target is missed.

python -m benchmarks.crowds [threads] [children] [tasks]
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path

from tests.jobs import Job, run

STALL_AFTER = 3
PAIRS = 5

# It computes for longer than --stall-after, so that the waits grow old and the watcher looks at them.
IDLE_THREADS = f"""
import queue, threading, time
jobs, stop = queue.Queue(), threading.Event()
for number in range(2000):
    threading.Thread(target=stop.wait if number % 2 else jobs.get, daemon=True).start()
began = last = time.perf_counter()
computing, longest = time.thread_time(), 0
while last - began < {2 * STALL_AFTER}:
    sum(range(1000))
    now = time.perf_counter()
    longest, last = max(longest, now - last), now
print((time.thread_time() - computing) / (last - began), longest)
"""
CHILDREN = """
import multiprocessing, time
context = multiprocessing.get_context("fork")
go = context.Event()
children = [context.Process(target=go.wait) for _ in range(300)]
for child in children:
    child.start()
print(time.time())
for child in children:
    child.join()
"""
TASKS = """
import asyncio, time

async def main():
    go = asyncio.Event()
    tasks = asyncio.gather(*(go.wait() for _ in range(100_000)))
    await asyncio.sleep(0)
    print(time.time())
    await tasks

asyncio.run(main())
"""


def threads(folder: Path) -> bool:
    """The share of the time for which the main thread runs. How fast a virtual core is varies more than that does."""
    watches = [None, [f"--stall-after={STALL_AFTER}"]] * PAIRS
    runs = [list(map(float, run(folder, IDLE_THREADS, watch=watch).stdout.split())) for watch in watches]
    plain, watched = (statistics.median(share for share, _ in runs[side::2]) for side in (0, 1))
    plain_pause, watched_pause = (max(pause for _, pause in runs[side::2]) for side in (0, 1))
    print(
        f"2,000 idle threads: watching costs a computing main thread {1 - watched / plain:.1%}; its longest pause is "
        f"{plain_pause * 1e3:.0f} ms plain and {watched_pause * 1e3:.0f} ms watched"
    )
    return watched / plain > 0.97 and watched_pause - plain_pause < 0.05


def hang(folder: Path, name: str, source: str) -> bool:
    watch = [f"--stall-after={STALL_AFTER}", f"--kill-after={3 * STALL_AFTER}", "--on-hang=kill"]
    with Job(folder, source, watch=watch, timeout=300) as job:
        job.wait_for("STALLED|DEADLOCK")
        late = (folder / "stderr").stat().st_mtime - float(job.stdout) - STALL_AFTER
        job.wait()
    filed = job.report_paths[0].stat().st_mtime - float(job.stdout) - STALL_AFTER
    print(
        f"a hang among {name}: told {late:.1f} s after the threshold and filed after {filed:.1f} s; "
        f"{len(job.reports)} report(s); exit code {job.returncode}"
    )
    return filed < 3 and len(job.reports) == 1 and job.returncode == 124


def main() -> int:
    measures = {
        "threads": threads,
        "children": lambda folder: hang(folder, "300 children", CHILDREN),
        "tasks": lambda folder: hang(folder, "100,000 tasks", TASKS),
    }
    with tempfile.TemporaryDirectory() as root:
        met = [measures[name](Path(root, name)) for name in sys.argv[1:] or measures]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
