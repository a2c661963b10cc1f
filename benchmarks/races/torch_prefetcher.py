"""A prefetcher beside a PyTorch training loop is drained and joined at an early stop, and may block in a last put."""

import contextlib
import queue
import sys
import threading

import torch

FIXED = "--fixed" in sys.argv


class Prefetcher:
    def __init__(self, loader):
        self.batches, self.stopping = queue.Queue(1), False
        self.thread = threading.Thread(target=self.fill, args=(loader,), name="prefetcher")
        self.thread.start()

    def fill(self, loader):
        for batch in loader:
            if self.stopping:
                return
            self.batches.put(batch)

    def close(self):
        if FIXED:
            self.stopping = True
        with contextlib.suppress(queue.Empty):
            self.batches.get_nowait()
        self.stopping = True
        self.thread.join()


data = torch.utils.data.TensorDataset(torch.randn(512, 32), torch.randint(10, (512,)))
loader = torch.utils.data.DataLoader(data, batch_size=16, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters())
prefetcher = Prefetcher(loader)
for _ in range(20):
    inputs, labels = prefetcher.batches.get()
    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
prefetcher.close()
