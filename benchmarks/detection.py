"""How soon hangs are found, and what looking for them costs. Exits with 1 if a target is missed."""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path

from native_program import build

import hangsafe as hs
from hangsafe import _native

# Each run is a new process, so this is the first DeadlockError. The pause puts it anywhere in the watchdog's tick.
DEADLOCK = """
import random, threading, time, hangsafe as hs
lock, var, started = hs.engine.Lock(), hs.engine.Var(), threading.Event()
with lock:
    hs.engine.push(lambda: (started.set(), lock.acquire()), writes=[var])
    started.wait()
    time.sleep(0.1 + random.random() / 10)
    closed = time.monotonic()
    try:
        var.wait()
    except hs.DeadlockError:
        print(time.monotonic() - closed)
"""

STALL = """
import threading, time, hangsafe as hs
var = hs.engine.Var()
hs.engine.push(threading.Event().wait, writes=[var])
print(time.monotonic(), flush=True)
var.wait()
"""


def show(what: str, value: float, target: float, unit: str, more: str = "") -> bool:
    print(f"{what}: {value:.3g} {unit}{more}; target under {target:g}: {'met' if value < target else 'MISSED'}")
    return value < target


def deadlock(scratch: Path) -> bool:
    with open(scratch / "watcher.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Raising does not wait for a report, so spare each run its reporter.
        variables = {**os.environ, "HANGSAFE_WATCHER": lock.name}
        runs = [subprocess.check_output([sys.executable, "-c", DEADLOCK], env=variables, timeout=60) for _ in range(20)]
    times = [float(run) * 1e3 for run in runs]
    return show("first DeadlockError, worst of 20", max(times), 100, "ms", f" (median {statistics.median(times):.0f})")


def stall_lateness(scratch: Path, watcher: list[str], threshold: float) -> float:
    reports = Path(tempfile.mkdtemp(dir=scratch))
    variables = {**os.environ, "HANGSAFE_STALL_AFTER": str(threshold), "HANGSAFE_REPORT_DIR": str(reports)}
    command = [*watcher, sys.executable, "-c", STALL]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        try:
            assert job.stdout
            due = float(job.stdout.readline()) + threshold
            while not any(reports.glob("*.json")) and time.monotonic() < due + 30:
                time.sleep(0.005)
            return time.monotonic() - due
        finally:
            job.terminate()


def stall(scratch: Path) -> bool:
    watchers = {"under hangsafe run": [sys.executable, "-m", "hangsafe_watchdog", "run", "--"], "with no watcher": []}
    met = []
    for name, watcher in watchers.items():
        worst = max(stall_lateness(scratch, watcher, threshold) for threshold in (2, 2, 3, 5))
        met.append(show(f"a stall's report {name}, worst of 4", worst, 1, "s", " after its threshold"))
    return all(met)


def random_graph(size: int) -> list[_native.NodeData]:
    """Two edges a node on average, going anywhere, which is the worst case for the processor's caches."""
    rng = random.Random(size)
    nodes: list[dict[str, object]] = []
    ids = [rng.getrandbits(63) for _ in range(size)]
    for number in ids:
        targets = rng.choices(ids, k=rng.randint(0, 4))
        nodes.append({"id": number, "targets": targets, "mode": "any" if rng.random() < 0.2 else "all"})
        if rng.random() < 0.01:
            nodes[-1]["wait"] = {"serial": 1}
    return json.loads(json.dumps(nodes))  # As in a snapshot, no two nodes share an object.


def solver(scratch: Path) -> bool:
    times = {}
    for size in (12_500, 25_000, 50_000, 100_000, 200_000, 400_000):
        nodes = random_graph(size)
        runs = timeit.repeat(lambda nodes=nodes: _native.solve(nodes), timer=time.thread_time, number=1, repeat=7)
        times[size] = statistics.median(runs)
        print(f"  {size:>7,} nodes: {times[size] * 1e3:6.1f} ms, {times[size] / size * 1e9:4.0f} ns each")
    return show("solving 100,000 nodes, from Python's dicts", times[100_000] * 1e3, 100, "ms")


def nanoseconds_per_call(call: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(call, number=10_000, repeat=31)) * 1e5


def recording(scratch: Path) -> bool:
    program = build("record_wait", ["journal"], scratch)
    native = float(subprocess.check_output([program, os.environ["HANGSAFE_JOURNAL_DIR"]]))

    stream, lock = _native.Stream("busy"), hs.engine.Lock()
    stream.next()

    def call() -> None:
        with _native.driver_wait("cudaFree"):
            pass

    def take() -> None:
        with lock:
            pass

    print(f"  from Python, the `with` block around a call into CUDA: {nanoseconds_per_call(call):.0f} ns")
    print(f"  from Python, taking and releasing a free hs.engine.Lock: {nanoseconds_per_call(take):.0f} ns")
    return show("recording a wait", native, 100, "ns")


def idle(scratch: Path) -> bool:
    hs.engine.push(int)
    hs.engine.wait_all()
    [task] = [task for task in Path("/proc/self/task").iterdir() if "hangsafe-watch" in (task / "comm").read_text()]

    def cpu_seconds() -> float:
        return int((task / "schedstat").read_text().split()[0]) / 1e9

    before, started = cpu_seconds(), time.monotonic()
    threading.Event().wait(15)
    share = (cpu_seconds() - before) / (time.monotonic() - started)
    return show("the idle watchdog thread, over 15 s", share * 100, 0.2, "% of a core")


def main() -> int:
    measures = {measure.__name__: measure for measure in (deadlock, stall, solver, recording, idle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=measures, action="append")
    chosen = parser.parse_args().only or measures
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}, Python {sys.version.split()[0]}")
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir="/dev/shm") as journals:
        os.environ["HANGSAFE_JOURNAL_DIR"] = journals
        met = [measures[name](Path(scratch)) for name in chosen]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
