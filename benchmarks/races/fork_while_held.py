"""A process is forked while a helper thread holds a lock that the child needs."""

import contextlib
import multiprocessing
import sys
import threading
import time

FIXED = "--fixed" in sys.argv
lock, stats = threading.Lock(), []


def sample():
    for _ in range(3):
        with lock:
            stats.append(time.time())
        time.sleep(0.01)


def evaluate():
    if not FIXED:
        lock.acquire()
    print(len(stats))


threading.Thread(target=sample, name="sampler").start()
child = multiprocessing.get_context("fork").Process(target=evaluate)
with lock if FIXED else contextlib.nullcontext():
    child.start()
child.join()
