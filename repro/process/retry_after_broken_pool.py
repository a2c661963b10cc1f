"""A worker is killed, the job recovers with a new pool, and a task there gets stuck. The death is not the cause."""

# repro expect: stalled never-signalled

import os
import queue
import signal
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor


def convert(batch_size: int) -> None:
    if batch_size > 32:
        os.kill(os.getpid(), signal.SIGKILL)  # as the out-of-memory killer would
    queue.Queue().get()  # blamed


if __name__ == "__main__":
    for size in 64, 32:
        try:
            with ProcessPoolExecutor(2) as pool:
                pool.submit(convert, size).result()
        except BrokenExecutor:
            print("trying a smaller batch")
