"""Trains ResNet-110 on CIFAR-10, or on the IDX files of MNIST or Fashion-MNIST.

    hangsafe run --on-hang kill --restarts 3 -- python examples/cifar10_resnet110.py DATA --checkpoints runs/cifar

The images stay in memory as bytes. Cropping, flipping and normalising are part of the captured step.
"""

import argparse
from pathlib import Path

import numpy as np

import hangsafe as hs
from hangsafe import nn, optim
from hangsafe.data import transforms

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", nargs="?", type=Path, help="a folder or an archive; without it, the data is synthetic")
parser.add_argument("--epochs", type=int, default=160)
parser.add_argument("--batch", type=int, default=128)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--padding", type=int, default=4, help="images move by up to this many pixels")
parser.add_argument("--checkpoints", help="a folder to save in after each epoch, and to resume from")
parser.add_argument("--device", default="cuda" if hs.cuda.is_available() else "cpu")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def synthetic(count):
    labels = np.arange(count) % 10
    noise = np.random.default_rng(count).integers(0, 70, (count, 3, 32, 32))
    return hs.data.Arrays((noise + 20 * labels.reshape(-1, 1, 1, 1)).astype(np.uint8), labels)


if args.data is None:
    print("No data was given, so this run uses synthetic images: noise whose brightness is the class.")
    train_set, test_set = synthetic(4 * args.batch), synthetic(args.batch)
else:
    kind = hs.data.MNIST if any(args.data.rglob("t10k-images*")) else hs.data.CIFAR10
    train_set, test_set = kind(args.data), kind(args.data, train=False)
train_loader = hs.data.DataLoader(train_set, args.batch, True, drop_last=True, device=args.device, seed=args.seed)
test_loader = hs.data.DataLoader(test_set, 500, device=args.device)

sample = next(iter(hs.data.DataLoader(train_set, 5000)))[0].numpy() / 255
normalize = transforms.Normalize(sample.mean((0, 2, 3)), sample.std((0, 2, 3)))
crop = transforms.RandomCrop(sample.shape[2:], args.padding)
augment = transforms.Compose([crop, transforms.RandomHorizontalFlip(), normalize])

hs.manual_seed(args.seed)
model = hs.models.resnet110(10, in_channels=sample.shape[1], zero_init_residual=True).to(args.device)
criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
optimizer = optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, weight_decay=5e-4, nesterov=True)
steps = args.epochs * len(train_loader)
scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, warmup=steps // 10)
on_gpu = args.device != "cpu"
scaler = hs.amp.GradScaler(enabled=on_gpu)
mean_loss, accuracy = hs.metrics.Mean(), hs.metrics.Accuracy()


@hs.capture
def train_step(images, labels):
    optimizer.zero_grad()
    with hs.autocast("cuda", enabled=on_gpu):
        loss = criterion(model(augment(images)), labels)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    mean_loss.update(loss)


@hs.capture
def test_step(images, labels):
    with hs.no_grad(), hs.autocast("cuda", enabled=on_gpu):
        accuracy.update(model(normalize(images)), labels)


if args.checkpoints:
    checkpoints = hs.Checkpoints(
        args.checkpoints, model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, loader=train_loader
    )
    checkpoints.resume()

for epoch in range(train_loader.epoch + 1, args.epochs + 1):
    model.train()
    mean_loss.reset()
    for images, labels in hs.progress(train_loader, f"epoch {epoch}", loss=mean_loss):
        train_step(images, labels)
    if args.checkpoints:
        checkpoints.save(epoch * len(train_loader))

    model.eval()
    accuracy.reset()
    for images, labels in test_loader:
        test_step(images, labels)
    print(f"epoch {epoch}: test accuracy {accuracy.compute():.2%}", flush=True)

if args.checkpoints:
    checkpoints.wait()
