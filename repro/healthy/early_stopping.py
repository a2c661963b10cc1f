"""A paced loop that can stop early has the shape of a retry, but gets somewhere on each turn."""

# repro expect: healthy

import time

for epoch in range(20):
    time.sleep(0.2)
    if 1 / (epoch + 1) < 0.001:
        break
