"""A request is cleared after it has been answered, while a heartbeat keeps the process busy."""

import sys
import threading
import time

FIXED = "--fixed" in sys.argv
asked, answered = threading.Event(), threading.Event()
beats = []


def heartbeat():
    while True:
        beats.append(time.time())
        time.sleep(0.05)


def serve():
    for _ in range(3):
        asked.wait()
        if FIXED:
            asked.clear()
        answered.set()
        if not FIXED:
            asked.clear()


threading.Thread(target=heartbeat, daemon=True).start()
threading.Thread(target=serve, name="server").start()
for _ in range(3):
    asked.set()
    answered.wait()
    answered.clear()
