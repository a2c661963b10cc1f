"""A thread syncs while it holds the lock that a host callback needs."""

# repro expect: deadlock callback-cycle
# repro needs: gpu
# repro says: "history"

import signal

from _flag import LIMIT_S, warm_up

import hangsafe as hs

x, _ = warm_up()
history = hs.engine.Lock("history")


def log_step():
    with history:  # blamed
        print("step done")


signal.alarm(LIMIT_S)  # so that the stream is not stuck for good
with history:
    hs.cuda.callback(log_step)
    print(x.sum().item())  # blamed
