"""One replica finds no objects, and returns before a SyncBatchNorm."""

# repro expect: deadlock replica-mismatch
# repro says: layer "norm"
# repro says: replica 1 is at the end of the forward pass

import hangsafe as hs
from hangsafe import nn


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.SyncBatchNorm(4)

    def forward(self, boxes):
        if not boxes.any():
            return boxes
        return self.norm(boxes)  # blamed


model = nn.DataParallel(Head(), ["cpu"] * 2)
model(hs.cat([hs.ones(2, 4), hs.zeros(2, 4)]))
