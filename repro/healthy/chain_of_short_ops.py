"""One wait outlasts the threshold while short ops keep finishing."""

# repro expect: healthy
# repro stall-after: 1

import time

import hangsafe as hs

log = hs.engine.Var("log")
for _ in range(150):
    hs.engine.push(lambda: time.sleep(0.02), reads=[log], writes=[log], name="append")
log.wait()
