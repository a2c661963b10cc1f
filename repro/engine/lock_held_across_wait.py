"""A thread holds a lock while it waits for an op that needs it."""

# repro expect: deadlock lock-cycle
# repro says: "stats"

import hangsafe as hs

stats = hs.engine.Lock("stats")
batch = hs.engine.Var("batch")


def decode():
    with stats:  # blamed
        pass


with stats:
    hs.engine.push(decode, writes=[batch])
    batch.wait()  # blamed
