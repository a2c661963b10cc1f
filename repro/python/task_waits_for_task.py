"""An executor's only worker waits for a task queued behind it."""

# repro expect: deadlock pool-starved

from concurrent.futures import ThreadPoolExecutor

pool = ThreadPoolExecutor(1)


def load_shard():
    return pool.submit(bytes, 8).result()  # blamed


pool.submit(load_shard).result()
