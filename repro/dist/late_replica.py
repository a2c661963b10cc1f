"""Three replicas wait at a SyncBatchNorm for one that is only late."""

# repro expect: healthy

import time

import hangsafe as hs
from hangsafe import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.SyncBatchNorm(1)

    def forward(self, x):
        if x[0, 0] == 0:
            time.sleep(4)
        return self.norm(x)


model = nn.DataParallel(Model(), ["cpu"] * 4)
model(hs.arange(8.0).view(8, 1)).sum().backward()
