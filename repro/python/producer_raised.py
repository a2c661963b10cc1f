"""A producer's exception stays in a future that nobody reads."""

# repro expect: stalled owner-gone
# repro says: no such shard

import queue
from concurrent.futures import ThreadPoolExecutor

batches = queue.Queue()


def produce():
    batches.put("first")
    raise OSError("no such shard")  # blamed


ThreadPoolExecutor(1).submit(produce)
while True:
    batches.get()
