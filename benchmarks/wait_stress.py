"""Many threads wait on one another in every way that can be proven, and no deadlock may be found.

The job's own watchdog thread judges it, and so does a reader of its file, hundreds of times a second. At the end one
real deadlock shows that both were looking. It runs once on the native core, and once through the Python API.
"""

from __future__ import annotations

import argparse
import fcntl
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from native_program import build

import hangsafe as hs
from hangsafe import _native

THREADS = 16
GROUP = 4
ROUNDS_PER_CHECK = 20


def judge_from_outside(path: str, ready: Any, looks: Any, deadlocks: Any) -> None:
    reader, judge = _native.Reader(path), _native.Judge(3600)
    ready.set()
    while (snapshot := reader.snapshot())["alive"]:
        deadlocks.value += sum(finding["new"] for finding in judge.observe(snapshot["nodes"]))
        looks.value += 1
        if not judge.suspicious:
            time.sleep(0.002)


def waits_so_far() -> dict[str, int]:
    """Only calls that really blocked are recorded."""
    return {kind: sum(histogram["counts"]) for kind, histogram in _native.snapshot()["wait_durations"].items()}


class Workload:
    def __init__(self, waits: int) -> None:
        self.waits = waits
        self.done = False
        self.locks = [hs.engine.Lock(f"lock {number}") for number in range(3)]
        self.queues: list[hs.engine.Queue[int]] = [hs.engine.Queue(1, producers=1, consumers=1) for _ in range(THREADS)]
        self.groups = [hs.engine.Barrier(GROUP) for _ in range(THREADS // GROUP)]
        self.everyone = hs.engine.Barrier(THREADS, action=self.check)
        self.vars = [hs.engine.Var() for _ in range(4)]

    def check(self) -> None:
        self.done = sum(waits_so_far().values()) >= self.waits

    def run(self, number: int) -> None:
        rng, group = random.Random(number), self.groups[number // GROUP]
        outbox, inbox = self.queues[number], self.queues[number - 1]
        group.join()
        self.everyone.join()
        outbox.join_as_producer()
        inbox.join_as_consumer()
        while not self.done:
            for _ in range(ROUNDS_PER_CHECK):
                self.lock_and_wait(rng)
                for _ in range(2):
                    outbox.put(number)
                    inbox.get()
                    group.wait()
            self.everyone.wait()

    def lock_and_wait(self, rng: random.Random) -> None:
        outer, inner = sorted(rng.sample(range(len(self.locks)), 2))
        var = rng.choice(self.vars)
        with self.locks[outer], self.locks[inner]:
            hs.engine.push(int, writes=[var])
            if rng.random() < 0.0005:
                time.sleep(0.01)  # The watchdog thread looks closely only at waits that have lasted a while.
            elif rng.random() < 0.2:
                var.wait()
        var.wait()


def fail(failure: threading.ExceptHookArgs) -> None:
    print(f"FAILED: {failure.exc_value!r}", file=sys.stderr, flush=True)
    os._exit(1)


def stress_python(count: int) -> int:
    workload = Workload(count)
    watcher_lock = open(f"{_native.journal_path()}.lock", "w")  # Holding it keeps the job from starting a reporter.
    fcntl.flock(watcher_lock, fcntl.LOCK_EX)
    context = multiprocessing.get_context("spawn")
    ready, looks, found = context.Event(), context.RawValue("q"), context.RawValue("q")
    context.Process(target=judge_from_outside, args=(_native.journal_path(), ready, looks, found), daemon=True).start()
    ready.wait()

    threading.excepthook = fail
    started = time.monotonic()
    threads = [threading.Thread(target=workload.run, args=(number,), daemon=True) for number in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive() and not (found.value or _native.snapshot()["incidents"]):
            thread.join(1)
    waits, false_alarms = waits_so_far(), _native.snapshot()["incidents"] + found.value
    print(f"{sum(waits.values()):,} waits from {THREADS} threads in {time.monotonic() - started:.0f} s: {waits}")
    print(f"{false_alarms} false deadlocks, with {looks.value:,} looks from outside")

    lock = hs.engine.Lock("taken twice")
    threading.Thread(target=lambda: (lock.acquire(), lock.acquire()), daemon=True).start()
    deadline = time.monotonic() + 10
    while not (seen := _native.snapshot()["incidents"] and found.value) and time.monotonic() < deadline:
        time.sleep(0.05)
    print(f"a real deadlock was {'found by both' if seen else 'MISSED'}")
    return 0 if seen and not false_alarms else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--native-waits", type=int, default=10_000_000)
    parser.add_argument("--python-waits", type=int, default=500_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir="/dev/shm") as journals:
        os.environ.update(HANGSAFE_ON_HANG="report", HANGSAFE_JOURNAL_DIR=journals)
        program = build("wait_stress", ["journal", "graph", "watchdog", "engine"], Path(scratch))
        status = subprocess.call([program, journals, str(arguments.native_waits)])
        return status or stress_python(arguments.python_waits)


if __name__ == "__main__":
    sys.exit(main())
