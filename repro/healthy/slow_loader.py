"""A loader's batches take longer than the stall limit, but do come."""

# repro expect: healthy

import threading
import time

import hangsafe as hs


class Samples:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 0:
            with hs.expect_wait("mounting the data", seconds=60):
                threading.Event().wait(3)
        elif index < 8:
            time.sleep(0.4)
        return index


for batch in hs.data.DataLoader(Samples(), batch_size=8, num_workers=2):
    print(batch)
