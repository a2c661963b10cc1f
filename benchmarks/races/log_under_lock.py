"""One thread logs while it holds a lock that another needs in order to format a record."""

import logging
import sys
import threading

FIXED = "--fixed" in sys.argv
logging.basicConfig(level=logging.INFO)


class Meter:
    def __init__(self):
        self.lock, self.total = threading.RLock(), 0

    def add(self, value):
        with self.lock:
            self.total += value
            if self.total == 30:
                logging.info("reached 30")

    def __str__(self):
        with self.lock:
            return str(self.total)


meter = Meter()
reporter = threading.Thread(target=lambda: logging.info("total %s", str(meter) if FIXED else meter))
reporter.start()
for _ in range(50):
    meter.add(1)
reporter.join()
