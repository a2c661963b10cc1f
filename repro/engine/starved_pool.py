"""Every worker of a pool waits for an op that needs a worker."""

# repro expect: deadlock pool-starved
# repro says: "io"

import threading

import hangsafe as hs

pool = hs.engine.Pool("io", workers=2)
all_busy = threading.Barrier(pool.workers)


def load_shard():
    all_busy.wait()
    index = hs.engine.Var("index")
    hs.engine.push(lambda: None, writes=[index], name="read index", pool=pool)
    index.wait()  # blamed


for _ in range(pool.workers):
    hs.engine.push(load_shard, pool=pool)
hs.engine.wait_all()
