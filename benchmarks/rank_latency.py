"""How soon each fault among ranks is named: python benchmarks/rank_latency.py [CASE_OR_FAMILY...]

The clock runs from the start of the last wait that a rank records to the finished report file, less the threshold
unless the hang is proven. The journals are read here, so the watcher does not time itself. Run nothing else meanwhile.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hangsafe import _native
from hangsafe_watchdog.repro import catalog, needs, trial

TARGET_S = 2.0
MEMORY = Path("/dev/shm")


def starts_of_waits(ignored: set[Path]) -> list[float]:
    starts = []
    for folder in set(MEMORY.glob("repro-*")) - ignored:
        with contextlib.suppress(OSError, ValueError):
            for path in folder.rglob("*.journal"):
                nodes = _native.read_journal(path)["nodes"]
                starts += [node["wait"]["since_ns"] / 1e9 for node in nodes if node["wait"] and not node["idle"]]
    return starts


def measure(case: catalog.Case) -> tuple[str, float]:
    ignored, seen = set(MEMORY.glob("repro-*")), []
    with ThreadPoolExecutor(1) as pool:
        began, running = time.monotonic(), pool.submit(trial.run, case, threading.Event())
        while not running.done():
            seen.append((time.monotonic(), starts_of_waits(ignored)))
            time.sleep(0.05)
    outcome = running.result()
    if fault := outcome.fault(case):
        return fault, float("inf")
    reported = began + outcome.seconds
    last = next(max(starts) for at, starts in reversed(seen) if starts and at < reported)
    threshold = 0 if case.verdict == "deadlock" else case.stall_after or trial.STALL_AFTER_S
    return outcome.label, reported - last - threshold


def main() -> int:
    names = sys.argv[1:] or ["ranks", "dist", "rank-fails-building-model"]
    cases = [case for name in names for case in catalog.find(name) if case.causes and not needs.missing(case)]
    worst = 0.0
    for case in cases:
        label, seconds = measure(case)
        worst = max(worst, seconds)
        print(f"{case.name:32} {label:32} {seconds:5.2f} s", flush=True)
    print(f"worst: {worst:.2f} s; target under {TARGET_S:g}: {'met' if worst < TARGET_S else 'MISSED'}")
    return worst >= TARGET_S


if __name__ == "__main__":
    sys.exit(main())
