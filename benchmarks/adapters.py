"""What `hangsafe run` adds to a trivial ASGI request, and to a stream of tiny Ray tasks. Exits with 1 from 3%.

    python -m benchmarks.adapters [asgi] [ray]

A watched job and a plain one stay up and take short turns, so that each pair of turns meets the same load. Two runs of
one job differ by a percent or two, so this takes several pairs of jobs. The rows for a bare socket, where the
client does next to nothing, show the most that a request can lose. They do not count for the exit code.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.adapters.programs import ON_LOOPBACK, RAY
from tests.jobs import Job

CLIENTS = {
    "http.client": "link = http.client.HTTPConnection(*address)\n"
    "ask = lambda: (link.request('GET', '/'), link.getresponse().read())",
    "a bare socket": "link = socket.create_connection(address)\n"
    r"ask = lambda: (link.sendall(b'GET / HTTP/1.1\r\nHost: localhost\r\n\r\n'), link.recv(4096))",
}

# Each answers a byte on stdin with the seconds that one request or task took.
ASGI = """
import os, socket, subprocess, sys, uvicorn

async def app(scope, receive, send):
    await send({{"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]}})
    await send({{"type": "http.response.body"}})

bytearray(1 << 22)  # Until it has freed a large block, glibc maps each of asyncio's buffers anew.
listener = socket.create_server(("127.0.0.1", 0))
CLIENT = f"import http.client, os, socket, statistics, timeit; address = {{listener.getsockname()}}\\n"
CLIENT += {client!r} + '''
while os.read(0, 1):
    print(statistics.median(timeit.repeat(ask, number=1, repeat=50)), flush=True)
'''
os.sched_setaffinity(0, {{min(os.sched_getaffinity(0))}})  # cores differ in speed
subprocess.Popen([sys.executable, "-S", "-c", CLIENT])
options = {{"lifespan": "off", "log_level": "error", "timeout_keep_alive": 60, "loop": {loop!r}}}
uvicorn.Server(uvicorn.Config(app, **options)).run([listener])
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
    **{
        f"asgi, {loop}, from {name}": (ASGI.format(loop=loop, client=client), 12, 60)
        for name, client in CLIENTS.items()
        for loop in ("asyncio", "uvloop")
    },
    "ray": (RAY_TASKS, 8, 60),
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
    misses = 0
    for name in (each for each in MEASURES if each.startswith(tuple(sys.argv[1:]) or "")):
        source, pairs, turns = MEASURES[name]
        with tempfile.TemporaryDirectory() as root:
            runs = [pair(Path(root), source, turns, (-1) ** number) for number in range(pairs)]
        times, shares = zip(*runs, strict=True)
        cost, error = statistics.mean(shares), statistics.stdev(shares) / pairs**0.5
        print(f"{name}: {statistics.median(times) * 1e6:.0f} µs plain, {cost:+.1%} (standard error {error:.1%})")
        misses += cost >= 0.03 and "bare" not in name
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
