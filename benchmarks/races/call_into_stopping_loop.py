"""A client hands a coroutine to a background loop that an idle timer is stopping."""

import asyncio
import sys
import threading

FIXED = "--fixed" in sys.argv
loop, lock, stopped = asyncio.new_event_loop(), threading.Lock(), threading.Event()


def stop():
    with lock:
        stopped.set()
        loop.call_soon_threadsafe(loop.stop)


def fetch():
    if not stopped.is_set():
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.001), loop).result()


runner = threading.Thread(target=loop.run_forever, name="loop")
runner.start()
timer = threading.Timer(0.1, stop)
timer.start()
for _ in range(3):
    if FIXED:
        with lock:
            fetch()
    else:
        fetch()
runner.join()
loop.close()
