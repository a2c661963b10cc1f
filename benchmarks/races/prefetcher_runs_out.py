"""A metric's op asks for one more batch, because the prefetcher has yet to say that the epoch is over."""

import sys
import threading

import hangsafe as hs

FIXED = "--fixed" in sys.argv
BATCHES = 3
batches = hs.engine.Queue(BATCHES, "batches", producers=1)
correct, epoch_is_over = hs.zeros(1), threading.Event()


def prefetch():
    batches.join_as_producer()
    for _ in range(BATCHES):
        batches.put(hs.ones(1))
    epoch_is_over.set()


def update_metric():
    correct.add_(batches.get())


threading.Thread(target=prefetch, name="prefetcher").start()
while correct.item() < BATCHES or not (FIXED or epoch_is_over.is_set()):
    hs.engine.push(update_metric, reads=[correct], writes=[correct])
