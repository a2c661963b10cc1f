"""A loader's worker waits for ever while it loads one sample."""

# repro expect: stalled loader-worker-stuck
# repro says: sample 5
# repro says: loader worker 0

import os

import hangsafe as hs


class Samples:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 5:
            open("named-pipe").close()  # blamed
        return index


os.mkfifo("named-pipe")
for batch in hs.data.DataLoader(Samples(), batch_size=2, num_workers=2):
    print(batch)
