"""A poll logs the same words on every turn, which is no progress."""

# repro expect: stalled poll-loop

import os
import time

while not os.path.exists("ready.flag"):  # blamed
    print("waiting for the data", flush=True)
    time.sleep(0.2)
