"""Producers and consumers share one condition, and notify() can wake one of the wrong kind."""

import sys
import threading

FIXED = "--fixed" in sys.argv
changed, slot = threading.Condition(), []
wake = changed.notify_all if FIXED else changed.notify


def produce():
    for item in range(4):
        with changed:
            changed.wait_for(lambda: not slot)
            slot.append(item)
            wake()


def consume():
    for _ in range(2):
        with changed:
            changed.wait_for(lambda: slot)
            slot.pop()
            wake()


threads = [threading.Thread(target=job) for job in (produce, consume, consume)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
