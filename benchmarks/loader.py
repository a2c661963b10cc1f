"""Images per second from one folder of JPEG files, through hangsafe's loader and PyTorch's, on the same cores.

Each decodes with Pillow, takes a random resized crop of 224 pixels, and delivers batches to the main process. PyTorch
is timed twice: with the same work, which leaves the pixels as bytes, and with its usual conversion and normalisation in
the workers. Rounds alternate, and include starting and ending the workers. Without a folder, the images are synthetic.
"""

import argparse
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import hangsafe as hs


def make_folder(root, count):
    random = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8)).resize((500, 375))
        pixels = np.asarray(coarse) // 8 * 7 + random.integers(0, 32, (375, 500, 1), np.uint8)
        (root / str(number % 4)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / str(number % 4) / f"{number}.jpg", quality=90)


class TorchFolder(torch.utils.data.Dataset):
    """The Pillow and PyTorch calls that torchvision's ImageFolder and transforms make."""

    def __init__(self, samples, normalize):
        self.samples, self.normalize = samples, normalize
        self.crop = hs.data.transforms.RandomResizedCrop(224)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        with open(path, "rb") as file:
            image = Image.open(file).convert("RGB")
        image = image.crop(self.crop._choose(image)).resize((224, 224), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        if self.normalize:
            pixels = pixels.contiguous().float().div(255).clone().sub_(0.45).div_(0.225)
        return pixels, label


def cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def measure(loader):
    """Images per second, and per second of CPU time in all processes."""
    began, used = time.perf_counter(), cpu_seconds()
    count = sum(len(labels) for _, labels in loader)
    return count / (time.perf_counter() - began), count / (cpu_seconds() - used)


def compare(root, args):
    options = {"batch_size": args.batch, "shuffle": True, "num_workers": args.workers}
    ours = hs.data.ImageFolder(root, hs.data.transforms.RandomResizedCrop(224))
    loaders = {
        "hangsafe": hs.data.DataLoader(ours, **options),
        "PyTorch, bytes": torch.utils.data.DataLoader(TorchFolder(ours.samples, False), **options),
        "PyTorch, normalised": torch.utils.data.DataLoader(TorchFolder(ours.samples, True), **options),
    }
    rounds = [[measure(loader) for loader in loaders.values()] for _ in range(args.rounds)]
    print(f"{len(ours)} images, {args.workers} workers, load {os.getloadavg()[0]:.1f}, medians of {args.rounds} rounds")
    for name, results in zip(loaders, zip(*rounds, strict=True), strict=True):
        rate, cpu_rate = map(statistics.median, zip(*results, strict=True))
        print(f"{name:20} {rate:7.0f} images/s {cpu_rate:7.0f} per CPU second")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", help="with a folder for each class")
    parser.add_argument("--images", type=int, default=1024, help="how many to make")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.folder:
        return compare(args.folder, args)
    with tempfile.TemporaryDirectory() as root:
        make_folder(Path(root), args.images)
        compare(root, args)


if __name__ == "__main__":
    main()
