"""The thread that should set an event has died, and a heartbeat that can get at the event goes on logging."""

# repro expect: stalled owner-gone
# repro says: FileNotFoundError

import threading
import time


class Service:
    def __init__(self):
        self.ready = threading.Event()
        threading.Thread(target=self.beat, daemon=True).start()
        threading.Thread(target=self.load, daemon=True).start()

    def beat(self):
        while True:
            print("alive", flush=True)
            time.sleep(0.2)

    def load(self):
        open("missing.cfg")  # blamed
        self.ready.set()


Service().ready.wait()
