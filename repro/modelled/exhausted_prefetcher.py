"""A metric's writer waits on a prefetcher that has run out.

The loop asks for one batch more than the epoch has, and the prefetcher has ended without closing its queue. What shows
is the copy of the metric to the host. The report's own cause was never confirmed.
"""

# repro expect: deadlock owner-gone
# repro says: prefetcher
# repro modelled-on: apache/mxnet 10123

import threading

import hangsafe as hs

BATCHES = 3
batches = hs.engine.Queue(2, "batches", producers=1)
correct = hs.zeros(1)


def prefetch():
    batches.join_as_producer()
    for _ in range(BATCHES):
        batches.put(hs.ones(1))


def update_metric():
    correct.add_(batches.get())  # blamed


threading.Thread(target=prefetch, name="prefetcher").start()
for _ in range(BATCHES + 1):
    hs.engine.push(update_metric, reads=[correct], writes=[correct])
print(correct.item())
