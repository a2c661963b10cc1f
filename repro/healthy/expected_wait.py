"""Nothing moves for a while, as `hs.expect_wait` announced."""

# repro expect: healthy
# repro stall-after: 1

import threading

import hangsafe as hs

dataset = hs.engine.Var("dataset")
with hs.expect_wait("dataset download", seconds=60):
    hs.engine.push_async(lambda done: threading.Timer(2.5, done).start(), writes=[dataset], name="download")
    dataset.wait()
