"""A real hang: two ops wait for each other, and the training loop waits for them.

hangsafe run -- python examples/stuck_var.py
"""

import threading

import hangsafe as hs

batch = hs.engine.Var("batch")
statistics = hs.engine.Var("statistics")
both_pushed = threading.Event()


def decode():
    both_pushed.wait()  # stands in for the time that decoding takes
    # "measure" writes the statistics, and it cannot start until this op has ended.
    statistics.wait()  # the bug


def measure():
    pass


print("Starting a job that deadlocks on purpose.", flush=True)
hs.engine.push(decode, writes=[batch], name="decode")
hs.engine.push(measure, reads=[batch], writes=[statistics], name="measure")
both_pushed.set()
try:
    batch.wait()
except hs.DeadlockError:
    print("The job got a DeadlockError instead of hanging.")
