"""A training loop holds a lock that its loader's worker needs."""

# repro expect: deadlock lock-cycle

import multiprocessing

import hangsafe as hs

cache_lock = multiprocessing.RLock()


class Samples:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        with cache_lock:  # blamed
            return index


with cache_lock:
    for batch in hs.data.DataLoader(Samples(), batch_size=2, num_workers=1):  # blamed
        print(batch)
