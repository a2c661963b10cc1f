"""A thread that is never told to stop keeps Python from exiting."""

# repro expect: stalled exit-blocked
# repro says: exit

import queue
import threading

lines = queue.SimpleQueue()


def write():
    while True:
        lines.get()  # blamed


threading.Thread(target=write).start()
