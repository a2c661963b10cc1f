"""What `hangsafe run` adds to a trivial ASGI request, and to a stream of tiny Ray tasks. Exits with 1 from 3%.

    python -m benchmarks.adapters [asgi] [uvloop] [ray]

A watched job and a plain one stay up and take short turns, so that each pair of turns meets the same load. Two runs of
one job differ by a percent or two, so this takes several pairs of jobs.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.adapters.programs import ON_LOOPBACK, RAY
from tests.jobs import Job

# Each answers a byte on stdin with the seconds that one request or task took.
ASGI = """
import os, socket, subprocess, sys, uvicorn

async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})

bytearray(1 << 22)  # Until it has freed a large block, glibc maps each of asyncio's buffers anew.
listener = socket.create_server(("127.0.0.1", 0))
CLIENT = f'''
import os, socket, statistics, time
link = socket.create_connection({listener.getsockname()})
def request():
    began = time.perf_counter()
    link.sendall(b"GET / HTTP/1.1\\\\r\\\\nHost: localhost\\\\r\\\\n\\\\r\\\\n")
    link.recv(4096)
    return time.perf_counter() - began
while os.read(0, 1):
    print(statistics.median(request() for _ in range(50)), flush=True)
'''
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # cores differ in speed
subprocess.Popen([sys.executable, "-S", "-c", CLIENT])
uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error", timeout_keep_alive=60, loop=LOOP)).run([listener])
"""
RAY_TASKS = f"""{RAY}
task = ray.remote(lambda: None)
while os.read(0, 1):
    began = time.perf_counter()
    ray.get([task.remote() for _ in range(200)])
    print((time.perf_counter() - began) / 200)
"""
# With the pairs of jobs, and the turns of each.
MEASURES = {
    "asgi": (ASGI.replace("LOOP", "'asyncio'"), 8, 100),
    "uvloop": (ASGI.replace("LOOP", "'uvloop'"), 8, 100),
    "ray": (RAY_TASKS, 4, 60),
}
WARM_UP = 10


def turn(job: Job) -> float:
    job.send(".")
    return float(job.process.stdout.readline())


def pair(folder: Path, source: str, turns: int, order: int) -> tuple[float, float]:
    """The plain time, and the share that watching adds."""
    watches, options = [None, []][::order], {"prefix": ON_LOOPBACK, "stdout": subprocess.PIPE}
    with (
        Job(folder / "first", source, watch=watches[0], **options) as first,
        Job(folder / "second", source, watch=watches[1], **options) as second,
    ):
        times = [(turn(first), turn(second))[::order] for _ in range(WARM_UP + turns)][WARM_UP:]
    return statistics.median(plain for plain, _ in times), statistics.median(b / a - 1 for a, b in times)


def main() -> int:
    costs = []
    for name in sys.argv[1:] or MEASURES:
        source, pairs, turns = MEASURES[name]
        with tempfile.TemporaryDirectory() as root:
            runs = [pair(Path(root), source, turns, (-1) ** number) for number in range(pairs)]
        times, shares = zip(*runs, strict=True)
        costs.append(statistics.mean(shares))
        error = statistics.stdev(shares) / pairs**0.5
        print(f"{name}: {statistics.median(times) * 1e6:.0f} µs plain, {costs[-1]:+.1%} (standard error {error:.1%})")
    return int(max(costs) >= 0.03)


if __name__ == "__main__":
    sys.exit(main())
