"""A build polls a lock file that a killed run left behind."""

# repro expect: stalled poll-loop

import pathlib
import time

baton = pathlib.Path("lock")
baton.touch()
while baton.exists():  # blamed
    time.sleep(0.1)
