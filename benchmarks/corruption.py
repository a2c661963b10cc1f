"""Damages a real journal and a real report, and runs each copy through all that reads them.

python -m benchmarks.corruption [COUNT [SEED]]
"""

import faulthandler
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.watchdog import corruption

BATCH = 100
HUNG_AFTER_S = 120


def main(count=10_000, seed=0):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folder, dice = Path(name), random.Random(seed)
        journal, report = corruption.samples(folder)
        for kind, damage in [
            ("journals", lambda: corruption.corrupt_journals(journal, folder, BATCH, dice)),
            ("reports", lambda: corruption.corrupt_reports(report, BATCH, dice)),
        ]:
            began, read, refused = time.process_time(), 0, 0
            for _ in range(count // BATCH):
                faulthandler.dump_traceback_later(HUNG_AFTER_S, exit=True)
                outcomes = damage()
                read, refused = read + outcomes["read"], refused + outcomes["refused"]
                print(f"{kind}: {read + refused:,}", end="\r", file=sys.stderr, flush=True)
            print(f"{kind}: {read:,} read and {refused:,} refused, in {time.process_time() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
