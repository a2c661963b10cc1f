"""Trains ResNet-50 the ImageNet way, on one GPU.

    hangsafe run --on-hang kill --restarts 3 -- python examples/imagenet_resnet50.py DATA --checkpoints runs/imagenet

DATA holds the folders train/ and val/, with a folder for each class, or MXNet's train.rec and val.rec. Workers decode
and crop. The batches go to the GPU as bytes, where flipping and normalising are part of the captured step.
"""

import argparse
import os
from pathlib import Path

import numpy as np

import hangsafe as hs
from hangsafe import nn, optim
from hangsafe.data import transforms

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", nargs="?", type=Path, help="without it, the data is synthetic")
parser.add_argument("--classes", type=int, help="by default the number of folders, or else 1000")
parser.add_argument("--epochs", type=int, default=90)
parser.add_argument("--batch", type=int, default=256)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16))
parser.add_argument("--checkpoints", help="a folder to save in every 1,000 steps, and to resume from")
parser.add_argument("--device", default="cuda" if hs.cuda.is_available() else "cpu")
args = parser.parse_args()


def dataset(part, transform, classes=None):
    if args.data is None:
        labels = np.arange(2 * args.batch) % 2
        noise = np.random.default_rng(len(part)).integers(0, 128, (len(labels), 3, args.size, args.size), np.uint8)
        return hs.data.Arrays(noise + (100 * labels.astype(np.uint8)).reshape(-1, 1, 1, 1), labels)
    if (args.data / f"{part}.rec").exists():
        return hs.data.ImageRecords(args.data / f"{part}.rec", transform)
    return hs.data.ImageFolder(args.data / part, transform, classes=classes)


if args.data is None:
    print("No data was given, so this run uses synthetic images: noise whose brightness is the class.")
train_set = dataset("train", transforms.RandomResizedCrop(args.size))
centre = transforms.Compose([transforms.Resize(args.size * 8 // 7), transforms.CenterCrop(args.size)])
val_set = dataset("val", centre, getattr(train_set, "classes", None))  # the same numbers, even if val lacks a class
options = {"num_workers": args.workers, "device": args.device}
train_loader = hs.data.DataLoader(train_set, args.batch, shuffle=True, drop_last=True, **options)
val_loader = hs.data.DataLoader(val_set, args.batch, **options)
flip = transforms.RandomHorizontalFlip()
normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

hs.manual_seed(0)
classes = args.classes or len(getattr(train_set, "classes", range(1000)))
model = hs.models.resnet50(classes, zero_init_residual=True).to(args.device)
criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
optimizer = optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, weight_decay=1e-4)
steps = args.epochs * len(train_loader)
scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, warmup=steps // 20)
on_gpu = args.device != "cpu"
scaler = hs.amp.GradScaler(enabled=on_gpu)
mean_loss, top1, top5 = hs.metrics.Mean(), hs.metrics.Accuracy(), hs.metrics.Accuracy(top_k=5)


@hs.capture
def train_step(images, labels):
    optimizer.zero_grad()
    with hs.autocast("cuda", enabled=on_gpu):
        loss = criterion(model(normalize(flip(images))), labels)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    mean_loss.update(loss)


@hs.capture
def val_step(images, labels):
    with hs.no_grad(), hs.autocast("cuda", enabled=on_gpu):
        logits = model(normalize(images))
    top1.update(logits, labels)
    top5.update(logits, labels)


step = 0
if args.checkpoints:
    checkpoints = hs.Checkpoints(
        args.checkpoints, model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, loader=train_loader
    )
    step = checkpoints.resume()

for epoch in range(train_loader.epoch + 1, args.epochs + 1):
    model.train()
    mean_loss.reset()
    for images, labels in hs.progress(train_loader, f"epoch {epoch}", loss=mean_loss):
        train_step(images, labels)
        step += 1
        if args.checkpoints and (step % 1000 == 0 or step == steps):
            checkpoints.save(step)

    model.eval()
    top1.reset()
    top5.reset()
    for images, labels in val_loader:
        val_step(images, labels)
    print(f"epoch {epoch}: top-1 {top1.compute():.2%}, top-5 {top5.compute():.2%}", flush=True)

if args.checkpoints:
    checkpoints.wait()
