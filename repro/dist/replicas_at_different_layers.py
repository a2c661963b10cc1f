"""Replicas take different branches, each with a SyncBatchNorm."""

# repro expect: deadlock replica-mismatch
# repro says: layer "day"
# repro says: layer "night"

import hangsafe as hs
from hangsafe import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.day = nn.SyncBatchNorm(3)
        self.night = nn.SyncBatchNorm(3)

    def forward(self, images):
        if images.mean() > 0.5:
            return self.day(images)  # blamed
        return self.night(images)  # blamed


model = nn.DataParallel(Model(), ["cpu"] * 4)
model(hs.cat([hs.ones(6, 3, 4, 4), hs.zeros(2, 3, 4, 4)]))
