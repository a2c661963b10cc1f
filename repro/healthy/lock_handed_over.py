"""A lock's taker has ended, and a timer releases it."""

# repro expect: healthy

import threading

gate = threading.Lock()
taker = threading.Thread(target=gate.acquire)
taker.start()
taker.join()
threading.Timer(3.5, gate.release).start()
gate.acquire()
