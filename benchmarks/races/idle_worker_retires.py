"""A pool's worker retires after ten idle seconds, just as a job is handed to it."""

import queue
import sys
import threading
from concurrent.futures import Future

FIXED = "--fixed" in sys.argv


class Pool:
    def __init__(self):
        self.jobs, self.lock, self.has_worker = queue.SimpleQueue(), threading.Lock(), False

    def submit(self, value):
        future = Future()
        with self.lock:
            self.jobs.put((future, value))
            if not self.has_worker:
                self.has_worker = True
                threading.Thread(target=self.work, name="worker", daemon=True).start()
        return future

    def work(self):
        while True:
            try:
                future, value = self.jobs.get(timeout=10)
            except queue.Empty:
                with self.lock:
                    if FIXED and not self.jobs.empty():
                        continue
                    self.has_worker = False
                    return
            future.set_result(value * value)


pool = Pool()
print([pool.submit(value).result() for value in range(5)])
