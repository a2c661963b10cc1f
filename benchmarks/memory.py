"""Memory from step 1,000 to step 10,000 of a small network, with workers, a schedule, metrics and checkpoints."""

import argparse
import multiprocessing
import os
import re
import tempfile
from pathlib import Path

import numpy as np

import hangsafe as hs
from hangsafe import nn
from hangsafe.data import transforms


def megabytes(pid, field):
    return int(re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)[1]) / 1024


def report(step, device):
    workers = sum(megabytes(child.pid, "VmRSS") for child in multiprocessing.active_children())
    line = f"step {step:6}: {megabytes('self', 'VmRSS'):.1f} MB resident, workers {workers:.1f} MB"
    line += f", {len(os.listdir('/proc/self/fd'))} open files"
    print(line + (f", GPU {hs.cuda.memory_reserved() / 2**20:.1f} MB" if device != "cpu" else ""), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device

    random = np.random.default_rng(0)
    dataset = hs.data.Arrays(random.integers(0, 256, (5600, 3, 8, 8), np.uint8), random.integers(0, 10, 5600))
    loader = hs.data.DataLoader(dataset, 8, shuffle=True, num_workers=2, device=device)
    augment = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.Normalize(0.5, 0.25)])
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(288, 10)]
    model = nn.Sequential(*layers).to(device)
    optimizer = hs.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scheduler = hs.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10500, warmup=100)
    accuracy = hs.metrics.Accuracy()

    @hs.capture
    def step(images, labels):
        optimizer.zero_grad()
        logits = model(augment(images))
        nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        scheduler.step()
        accuracy.update(logits, labels)

    with tempfile.TemporaryDirectory() as folder:
        checkpoints = hs.Checkpoints(folder, model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
        while scheduler.last_epoch < 10000:
            for images, labels in loader:
                step(images, labels)
                if scheduler.last_epoch % 250 == 0:
                    checkpoints.save(scheduler.last_epoch)
                if scheduler.last_epoch % 1000 == 0:
                    report(scheduler.last_epoch, device)
        checkpoints.wait()


if __name__ == "__main__":
    main()
