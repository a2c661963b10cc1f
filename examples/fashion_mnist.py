"""Trains a ResNet on Fashion-MNIST, in mixed precision with a captured step.

    sudo apt install dataset-fashion-mnist
    hangsafe run -- python examples/fashion_mnist.py

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT licence.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import hangsafe as hs
from hangsafe import nn, optim
from hangsafe.data import transforms

SIZE = 28
SHIFT = 2  # training images move by up to this many pixels each way
SMOOTHING = 0.1
SGD_OPTIONS = {"momentum": 0.9, "weight_decay": 5e-4, "nesterov": True}


def make_resnet(nn, width):
    """A ResNet-18 for small images. `nn` is hangsafe.nn or torch.nn: the code is the same."""

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            self.bn1 = nn.BatchNorm2d(outputs)
            self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
            self.bn2 = nn.BatchNorm2d(outputs)
            self.relu = nn.ReLU()
            self.shortcut = nn.Identity()
            if stride != 1:
                self.shortcut = nn.Sequential(
                    nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
                )

        def forward(self, x):
            y = self.relu(self.bn1(self.conv1(x)))
            return self.relu(self.bn2(self.conv2(y)) + self.shortcut(x))

    layers = [nn.Conv2d(1, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    for stride in (1, 1, 2, 1, 2, 1, 2, 1):
        layers.append(Block(width, width * stride, stride))
        width *= stride
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def load(folder, train, limit, device):
    try:
        dataset = hs.data.MNIST(folder, train)
    except FileNotFoundError as error:
        sys.exit(f"{error}: install Debian's dataset-fashion-mnist, or give the files' folder")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {error}")
    return hs.tensor(dataset.data[:limit, None], device=device), hs.tensor(dataset.targets[:limit], device=device)


def normalise(images):
    return (images.float() - 73.0) / 90.0


def one_cycle(peak, step, steps):
    """Rises for the first quarter of training, then falls to zero."""
    return peak * float(np.interp((step + 0.5) / steps, (0, 0.25, 1), (0, 1, 0)))


def make_step(framework, model, optimizer, device):
    """One training step. `framework` is hangsafe or torch."""
    mixed = device == "cuda"
    scaler = framework.amp.GradScaler(enabled=mixed)
    criterion = framework.nn.CrossEntropyLoss(label_smoothing=SMOOTHING)

    def step(images, labels):
        optimizer.zero_grad()
        with framework.autocast(device, dtype=framework.float16, enabled=mixed):
            loss = criterion(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


def train(args):
    train_images, train_labels = load(args.folder, True, args.limit, args.device)
    test_images, test_labels = load(args.folder, False, args.limit, args.device)
    test_images = normalise(test_images)
    shift_and_flip = transforms.Compose([transforms.RandomCrop(SIZE, SHIFT), transforms.RandomHorizontalFlip()])
    model = make_resnet(nn, args.width).to(args.device)
    optimizer = optim.SGD(model.parameters(), lr=args.lr, **SGD_OPTIONS)
    step = hs.capture(make_step(hs, model, optimizer, args.device))

    @hs.capture
    def count_correct(images, labels):
        with hs.no_grad(), hs.autocast(args.device, dtype=hs.float16, enabled=args.device == "cuda"):
            return (model(images).argmax(1) == labels).sum()

    batches = [slice(start, start + args.batch) for start in range(0, len(train_labels), args.batch)]
    test_batches = [slice(start, start + 1000) for start in range(0, len(test_labels), 1000)]
    began = time.perf_counter()
    for epoch in range(args.epochs):
        start = time.perf_counter()
        order = hs.randperm(len(train_labels), device=args.device)
        images, labels = normalise(shift_and_flip(train_images[order])), train_labels[order]
        model.train()
        losses = []
        for number, batch in enumerate(batches, start=epoch * len(batches)):
            optimizer.param_groups[0]["lr"] = one_cycle(args.lr, number, args.epochs * len(batches))
            losses.append(step(images[batch], labels[batch]))
        loss = hs.stack(losses).mean().item()  # the epoch's first wait for the GPU
        pace = 1000 * (time.perf_counter() - start) / len(batches)

        model.eval()
        correct = sum(count_correct(test_images[batch], test_labels[batch]) for batch in test_batches)
        accuracy = correct.item() / len(test_labels)
        print(f"epoch {epoch + 1:2}: loss {loss:.3f}, test accuracy {accuracy:.2%}, {pace:.2f} ms per step", flush=True)
    print(f"test accuracy: {accuracy:.2%} after {time.perf_counter() - began:.1f} s", flush=True)


def time_step(framework, args):
    """Milliseconds per step of a new model on one random batch: the median of five rounds, after one to warm up."""
    model = make_resnet(framework.nn, args.width).to(args.device, memory_format=framework.channels_last)
    step = make_step(framework, model, framework.optim.SGD(model.parameters(), lr=0.01, **SGD_OPTIONS), args.device)
    if framework is hs:
        step = hs.capture(step)
    images = framework.randn(args.batch, 1, SIZE, SIZE, device=args.device).to(memory_format=framework.channels_last)
    labels = framework.randint(0, 10, (args.batch,), device=args.device)
    steps = 50 if args.device == "cuda" else 1
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(steps):
            step(images, labels)
        if args.device == "cuda":
            framework.cuda.synchronize()
        rounds.append(1000 * (time.perf_counter() - start) / steps)
    return statistics.median(rounds[1:])


def import_torch(device):
    try:
        import torch
    except ImportError:
        sys.exit("--compare needs PyTorch: pip install torch")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("--compare needs a CUDA build of PyTorch, and this one finds no GPU")
    torch.backends.cudnn.benchmark = True
    return torch


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text}, expected 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--epochs", type=positive, default=15)
    parser.add_argument("--batch", type=positive, default=256)
    parser.add_argument("--width", type=positive, default=64, help="channels in the first stage")
    parser.add_argument("--lr", type=float, default=0.2, help="the peak learning rate")
    parser.add_argument("--limit", type=positive, help="use only this many images, for a quick try")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compare", action="store_true", help="then time a step beside PyTorch eager")
    args = parser.parse_args()

    if args.device == "cuda" and not hs.cuda.is_available():
        sys.exit("no GPU is available: it needs the cuda12 or cuda13 extra. For a small try: --device cpu --limit 1000")
    torch = import_torch(args.device) if args.compare else None
    hs.manual_seed(args.seed)
    train(args)
    if torch is not None:
        ours, theirs = time_step(hs, args), time_step(torch, args)
        print(f"ms per step: hangsafe {ours:.2f}, PyTorch eager {theirs:.2f} ({theirs / ours:.2f}x)")


if __name__ == "__main__":
    main()
