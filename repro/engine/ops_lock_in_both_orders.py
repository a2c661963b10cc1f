"""Two ops take two locks in opposite orders."""

# repro expect: deadlock lock-cycle
# repro says: "weights"
# repro says: "stats"

import threading

import hangsafe as hs

weights, stats = hs.engine.Lock("weights"), hs.engine.Lock("stats")
each_has_one = threading.Barrier(2)


def update():
    with weights:
        each_has_one.wait()
        with stats:  # blamed
            pass


def evaluate():
    with stats:
        each_has_one.wait()
        with weights:  # blamed
            pass


hs.engine.push(update)
hs.engine.push(evaluate)
hs.engine.wait_all()
