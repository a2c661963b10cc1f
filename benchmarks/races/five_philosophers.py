"""Five workers each take the shard to their left and then the one to their right."""

import sys
import threading

FIXED = "--fixed" in sys.argv
shards = [threading.Lock() for _ in range(5)]


def merge(left):
    pair = [left, (left + 1) % 5]
    first, second = sorted(pair) if FIXED else pair
    with shards[first], shards[second]:
        print("merged", pair)


threads = [threading.Thread(target=merge, args=(left,)) for left in range(5)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
