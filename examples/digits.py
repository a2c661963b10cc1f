"""Trains a small convolutional network on the 8 x 8 handwritten digits that come with scikit-learn.

    hangsafe run -- python examples/digits.py

The digits are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import argparse
import math
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import hangsafe as hs
from hangsafe import nn, optim
from hangsafe.nn import functional as F

BATCH = 64
PEAK_LR = 0.01


def convolution(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), help="the default is a GPU if there is one")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0, help="for the weights, the batches and the held-out digits")
    args = parser.parse_args()
    device = args.device or ("cuda" if hs.cuda.is_available() else "cpu")
    hs.manual_seed(args.seed)
    threadpool_limits(1)  # on matrices this small, BLAS threads only get in the way of a busy machine

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    parts = train_test_split(images, digits.target, test_size=0.25, stratify=digits.target, random_state=args.seed)
    train_images, test_images, train_labels, test_labels = (hs.tensor(part, device=device) for part in parts)

    model = nn.Sequential(
        convolution(1, 16),
        convolution(16, 32),
        nn.MaxPool2d(2),
        convolution(32, 64),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(64 * 4 * 4, 10),
    ).to(device)
    optimizer = optim.AdamW(model.parameters(), lr=PEAK_LR)

    @hs.capture
    def step(images, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        return loss.detach()

    start = time.perf_counter()
    steps = args.epochs * math.ceil(len(train_labels) / BATCH)
    done = 0
    with tqdm(total=steps, desc=f"training on {device}", unit="step") as bar:
        for _ in range(args.epochs):
            order = hs.randperm(len(train_labels), device=device)
            for first in range(0, len(order), BATCH):
                batch = order[first : first + BATCH]
                optimizer.param_groups[0]["lr"] = PEAK_LR * math.sin(math.pi * (done + 0.5) / steps)
                loss = step(train_images[batch], train_labels[batch])
                done += 1
                bar.update()
            bar.set_postfix(loss=f"{loss.item():.3f}")
    seconds = time.perf_counter() - start

    model.eval()
    with hs.no_grad():
        accuracy = (model(test_images).argmax(1) == test_labels).float().mean().item()
    print(f"accuracy: {accuracy:.2%} on {len(test_labels)} held-out digits, after {seconds:.1f} s of training")


if __name__ == "__main__":
    main()
