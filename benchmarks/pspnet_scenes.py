"""PSPNet's mean IoU beside PyTorch's, on held-out scenes composed of Fashion-MNIST items.

    python benchmarks/pspnet_scenes.py FOLDER

A scene is four items, each of random size and place in its own quarter of a noisy background. An item's lit pixels
have its class, and the rest are background. Test scenes use only test items. Both frameworks start from the same
weights, and see the same batches with the same schedule, in float16 with loss scaling.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research, under the MIT licence.
"""

import argparse
import time

import numpy as np
import torch
import torch_models
from PIL import Image

import hangsafe as hs

SIZE = 128
CLASSES = 11
LIT = 24  # the dimmest pixel that belongs to an item


def compose(items, count, seed):
    random = np.random.default_rng(seed)
    images = random.integers(0, LIT, (count, SIZE, SIZE), np.uint8)
    masks = np.zeros((count, SIZE, SIZE), np.uint8)
    half = SIZE // 2
    chosen = np.resize(random.permutation(len(items)), (count, 4))
    sides = random.integers(52, half + 1, (count, 4))
    corners = random.integers(0, half - sides[..., None] + 1, (count, 4, 2)) + half * np.argwhere(np.ones((2, 2)))
    for (scene, quarter), index in np.ndenumerate(chosen):
        side, (top, left) = int(sides[scene, quarter]), corners[scene, quarter]
        item = np.asarray(Image.fromarray(items.data[index]).resize((side, side), Image.Resampling.BILINEAR))
        place = scene, slice(top, top + side), slice(left, left + side)
        images[place] = np.maximum(images[place], item)
        masks[place] = (item >= LIT) * (items.targets[index] + 1)
    return hs.data.Arrays(images[:, None], masks)


def run(framework, model, train_set, test_set, args):
    """Trains the model, and returns the mean IoU. `framework` is hangsafe or torch."""
    mixed, began = args.device == "cuda", time.perf_counter()
    model = model.to(args.device, memory_format=framework.channels_last)
    loader = hs.data.DataLoader(train_set, args.batch, shuffle=True, drop_last=True, seed=args.seed)
    steps = args.epochs * len(loader)
    optimizer = framework.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, weight_decay=1e-4)
    scheduler = framework.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), 1) * (1 - step / steps) ** 0.9
    )
    scaler = framework.amp.GradScaler(init_scale=1024.0, enabled=mixed)
    criterion = framework.nn.CrossEntropyLoss()

    def moved(tensor):
        return framework.from_numpy(tensor.numpy()).to(args.device)

    def forward(images):
        return model(images.float().expand(-1, 3, -1, -1).contiguous(memory_format=framework.channels_last) / 80 - 0.8)

    def step(images, masks):
        optimizer.zero_grad()
        with framework.autocast("cuda", dtype=framework.float16, enabled=mixed):
            main, auxiliary = forward(images)
            loss = criterion(main, masks.long()) + 0.4 * criterion(auxiliary, masks.long())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        return loss.detach()

    if framework is hs:
        step = hs.capture(step)
    for epoch in range(1, args.epochs + 1):
        loss = framework.stack([step(moved(images), moved(masks)) for images, masks in loader]).mean().item()
        print(
            f"{framework.__name__}, epoch {epoch}: loss {loss:.3f} at {time.perf_counter() - began:.0f} s", flush=True
        )

    model.eval()
    metric = hs.metrics.MeanIoU(CLASSES)  # on the CPU, and the same for both
    for images, masks in hs.data.DataLoader(test_set, args.batch, drop_last=True):
        with framework.no_grad(), framework.autocast("cuda", dtype=framework.float16, enabled=mixed):
            metric.update(hs.tensor(forward(moved(images)).float().cpu().numpy()), masks)
    return metric.compute()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="Fashion-MNIST's IDX files")
    parser.add_argument("--scenes", type=int, default=15000)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=("hangsafe", "torch"), help="so that the two can run side by side")
    args = parser.parse_args()

    train_set = compose(hs.data.MNIST(args.folder), args.scenes, seed=1)
    test_set = compose(hs.data.MNIST(args.folder, train=False), max(args.scenes // 12, args.batch), seed=2)
    hs.manual_seed(args.seed)
    torch.manual_seed(args.seed)
    ours, theirs = hs.models.pspnet(CLASSES, zero_init_residual=True), torch_models.pspnet(CLASSES)
    theirs.load_state_dict({key: torch.from_numpy(value.numpy()) for key, value in ours.state_dict().items()})
    for framework, model in ((hs, ours), (torch, theirs)):
        if args.only in (None, framework.__name__):
            print(f"{framework.__name__}: mean IoU {run(framework, model, train_set, test_set, args):.4f}", flush=True)


if __name__ == "__main__":
    main()
