"""Trains PSPNet for semantic segmentation, on one GPU.

    hangsafe run -- python examples/pspnet.py DATA --classes 21 --backbone resnet50.safetensors

DATA holds images/train, images/val, masks/train and masks/val. A mask has its image's name, and its pixels are class
numbers, as grey levels or a palette. 255 is left out of the loss and the score, so black and white masks need
converting to 0 and 1.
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
parser.add_argument("--classes", type=int, default=21)
parser.add_argument("--backbone", help="ResNet-50 weights to start from, such as timm/resnet50.a1_in1k's")
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--batch", type=int, default=16)
parser.add_argument("--size", type=int, default=473)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16))
parser.add_argument("--checkpoints", help="a folder to save in after each epoch, and to resume from")
parser.add_argument("--device", default="cuda" if hs.cuda.is_available() else "cpu")
args = parser.parse_args()


def dataset(part, *steps):
    if args.data is not None:
        return hs.data.ImageMaskPairs(
            args.data / "images" / part, args.data / "masks" / part, transforms.Compose(steps)
        )
    random = np.random.default_rng(len(part))
    block = np.arange(args.size) * 3 // args.size
    masks = random.integers(0, args.classes, (2 * args.batch, 3, 3))[:, block][:, :, block]
    colours = np.random.default_rng(0).integers(0, 256, (args.classes, 3), np.uint8)
    return hs.data.Arrays(colours[masks].transpose(0, 3, 1, 2), masks)


if args.data is None:
    print("No data was given, so this run uses synthetic images: blocks whose colour is the class.")
train_set = dataset("train", transforms.RandomScale(0.5, 2.0), transforms.RandomCrop(args.size))
val_set = dataset("val", transforms.CenterCrop(args.size))
options = {"num_workers": args.workers, "device": args.device}
train_loader = hs.data.DataLoader(train_set, args.batch, shuffle=True, drop_last=True, **options)
val_loader = hs.data.DataLoader(val_set, args.batch, **options)
flip = transforms.RandomHorizontalFlip()
normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

hs.manual_seed(0)
model = hs.models.pspnet(args.classes, zero_init_residual=True).to(args.device)
if args.backbone:
    missing, unused = model.load_state_dict(hs.load(args.backbone), strict=False)
    if lacking := [key for key in missing if not key.startswith(("pyramid.", "head.", "aux_head."))]:
        parser.error(f"{args.backbone} is not a ResNet-50's state dict: it lacks {lacking[:3]}, and has {unused[:3]}")
    print(f"Loaded the backbone from {args.backbone}, leaving out {unused}")
criterion = nn.CrossEntropyLoss(ignore_index=255)
optimizer = optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, weight_decay=1e-4)
steps = args.epochs * len(train_loader)
scheduler = optim.lr_scheduler.PolynomialLR(optimizer, steps, power=0.9, warmup=steps // 20)
on_gpu = args.device != "cpu"
scaler = hs.amp.GradScaler(enabled=on_gpu)
mean_loss, mean_iou = hs.metrics.Mean(), hs.metrics.MeanIoU(args.classes)


@hs.capture
def train_step(images, masks):
    images, masks = flip(images, masks)
    optimizer.zero_grad()
    with hs.autocast("cuda", enabled=on_gpu):
        main, auxiliary = model(normalize(images))
        loss = criterion(main, masks) + 0.4 * criterion(auxiliary, masks)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    mean_loss.update(loss)


@hs.capture
def val_step(images, masks):
    with hs.no_grad(), hs.autocast("cuda", enabled=on_gpu):
        mean_iou.update(model(normalize(images)), masks)


if args.checkpoints:
    checkpoints = hs.Checkpoints(
        args.checkpoints, model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, loader=train_loader
    )
    checkpoints.resume()

for epoch in range(train_loader.epoch + 1, args.epochs + 1):
    model.train()
    mean_loss.reset()
    for images, masks in hs.progress(train_loader, f"epoch {epoch}", loss=mean_loss):
        train_step(images, masks)
    if args.checkpoints:
        checkpoints.save(epoch * len(train_loader))

    model.eval()
    mean_iou.reset()
    for images, masks in val_loader:
        val_step(images, masks)
    seen = np.isfinite(mean_iou.per_class()).sum()
    print(f"epoch {epoch}: mean IoU of the centre crops {mean_iou.compute():.4f}, over {seen} classes", flush=True)

if args.checkpoints:
    checkpoints.wait()
