"""A counted loop does nothing but sleep, which from outside looks like a poll."""

# repro expect: healthy

import time

for _ in range(20):
    time.sleep(0.2)
