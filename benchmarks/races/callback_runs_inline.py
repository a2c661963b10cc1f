"""A done callback takes a lock that its adder holds, and runs at once if the future has already finished."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

FIXED = "--fixed" in sys.argv
lock, pending = threading.Lock(), set()


def forget(future):
    with lock:
        pending.discard(future)


with ThreadPoolExecutor(2) as pool:
    for _ in range(4):
        with lock:
            future = pool.submit(time.sleep, 0.02)
            pending.add(future)
            if not FIXED:
                future.add_done_callback(forget)
        if FIXED:
            future.add_done_callback(forget)
