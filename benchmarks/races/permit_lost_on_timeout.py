"""A caller that times out cancels its job, and a job that never ran does not give its permit back."""

import sys
import threading
from concurrent import futures

FIXED = "--fixed" in sys.argv
permits = threading.Semaphore(1)


def upload():
    permits.release()


with futures.ThreadPoolExecutor(1) as pool:
    for _ in range(3):
        permits.acquire()
        job = pool.submit(upload)
        try:
            job.result(timeout=0.5)
        except futures.TimeoutError:
            if job.cancel() and FIXED:
                permits.release()
