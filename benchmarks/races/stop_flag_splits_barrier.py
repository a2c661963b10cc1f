"""Replicas read a stop flag at different moments, so one leaves while the other waits at the barrier."""

import sys
import threading
import time

FIXED = "--fixed" in sys.argv
stop, decided = threading.Event(), []
barrier = threading.Barrier(2, action=lambda: decided.append(stop.is_set()))


def replica():
    for _ in range(20):
        time.sleep(0.001)
        barrier.wait()
        if decided[-1] if FIXED else stop.is_set():
            return


replicas = [threading.Thread(target=replica) for _ in range(2)]
for thread in replicas:
    thread.start()
time.sleep(0.2)
stop.set()
for thread in replicas:
    thread.join()
