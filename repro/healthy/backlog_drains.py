"""A consumer works through a full queue, mostly asleep."""

# repro expect: healthy

import queue
import threading
import time

uploads = queue.Queue()


def upload():
    while True:
        uploads.get()
        time.sleep(0.2)
        uploads.task_done()


for number in range(20):
    uploads.put(number)
threading.Thread(target=upload, daemon=True).start()
uploads.join()
