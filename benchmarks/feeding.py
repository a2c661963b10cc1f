"""What the loader adds to ResNet-110's captured step on a GPU, at batch 128.

"resident" repeats one prepared batch. "loader" shuffles 50,000 images in host memory, uploads each batch as bytes, and
crops, flips and normalises it in the step. The figures are medians of rounds that alternate.
"""

import argparse
import statistics
import time

import numpy as np

import hangsafe as hs
from hangsafe.data import transforms

BATCH = 128


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=50000)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()

    random = np.random.default_rng(0)
    pixels = random.integers(0, 256, (args.images, 32, 32, 3), np.uint8).transpose(0, 3, 1, 2)
    dataset = hs.data.Arrays(pixels, random.integers(0, 10, args.images))
    augment = transforms.Compose(
        [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.Normalize(0.5, 0.25)]
    )
    model = hs.models.resnet110(zero_init_residual=True).to(args.device)
    optimizer = hs.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scaler = hs.amp.GradScaler(enabled=args.device != "cpu")

    @hs.capture
    def step(images, labels):
        optimizer.zero_grad()
        with hs.autocast("cuda", enabled=args.device != "cpu"):
            loss = hs.nn.functional.cross_entropy(
                model(augment(images) if images.dtype is hs.uint8 else images), labels
            )
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    def milliseconds(batches):
        began = time.perf_counter()
        losses = [step(images, labels) for images, labels in batches]
        losses[-1].item()
        return 1000 * (time.perf_counter() - began) / len(losses)

    options = {"shuffle": True, "drop_last": True, "device": args.device}
    loader = hs.data.DataLoader(dataset, BATCH, **options)
    images, labels = next(iter(loader))
    feeds = {
        "resident": [(augment(images), labels)] * len(loader),
        "loader": loader,
        "loader, 2 workers": hs.data.DataLoader(dataset, BATCH, num_workers=2, persistent_workers=True, **options),
    }
    rounds = [[milliseconds(batches) for batches in feeds.values()] for _ in range(4)][1:]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, median in zip(feeds, medians, strict=True):
        print(f"{name}: {median:.3f} ms a step ({median / medians[0] - 1:+.1%})")


if __name__ == "__main__":
    main()
