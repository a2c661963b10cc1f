"""Pool workers test that a queue is not empty, and then block to get from it."""

import contextlib
import queue
import sys
from multiprocessing.pool import ThreadPool

FIXED = "--fixed" in sys.argv
files = queue.Queue()
for number in range(40):
    files.put(number)


def drain(_):
    with contextlib.suppress(queue.Empty):
        while not files.empty():
            files.get(block=not FIXED)


with ThreadPool(3) as pool:
    pool.map(drain, range(3))
