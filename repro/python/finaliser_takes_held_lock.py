"""The garbage collector runs a `__del__` that needs the lock which its thread holds, as in LMCache 4675."""

# repro expect: deadlock lock-cycle

import gc
import threading

metrics_lock = threading.Lock()


class Block:
    def __del__(self) -> None:
        with metrics_lock:  # blamed
            pass


block = Block()
vars(block)["owner"] = block  # A cycle, which only the collector frees.
with metrics_lock:  # blamed
    del block
    gc.collect()  # Any allocation may start it.
