"""One op computes for longer than the stall threshold."""

# repro expect: healthy
# repro stall-after: 1

import hashlib
import time

import hangsafe as hs


def checksum():
    digest, end = hashlib.sha256(), time.monotonic() + 2.5
    while time.monotonic() < end:
        digest.update(bytes(1 << 20))


archive = hs.engine.Var("archive")
hs.engine.push(checksum, writes=[archive])
archive.wait()
