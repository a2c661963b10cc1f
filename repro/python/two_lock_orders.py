"""Two threads take two locks in opposite orders."""

# repro expect: deadlock lock-cycle
# repro says: "stats"

import threading

weights, stats, both_hold = threading.Lock(), threading.RLock(), threading.Barrier(2)


def report():
    with stats:
        both_hold.wait()
        with weights:  # blamed
            pass


threading.Thread(target=report).start()
with weights:
    both_hold.wait()
    with stats:  # blamed
        pass
