"""A worker is killed while it holds a shared lock."""

# repro expect: stalled worker-died
# repro says: SIGKILL

import multiprocessing
import signal

context = multiprocessing.get_context("fork")
index = context.Lock()


def update():
    with index:  # blamed
        signal.raise_signal(signal.SIGKILL)


worker = context.Process(target=update)
worker.start()
worker.join()
index.acquire()
