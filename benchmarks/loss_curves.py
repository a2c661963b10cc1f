"""Each model's loss beside PyTorch's for 20 steps: the same weights and batches, float32, and no dropout.

    python -m benchmarks.loss_curves [--device cuda]

The last column is PyTorch against itself, with its weights changed in the last bit. A deep network amplifies rounding,
so no two implementations can be expected to agree better than that. Each residual branch's last batch norm starts at
a weight of 0.1: at 1, PyTorch's own losses for ResNet-110 part by several percent, even at a learning rate of 1e-5.
"""

import argparse
import os

import numpy as np
import torch

import hangsafe as hs
from benchmarks import torch_models

CLASSES = 4
# The batch size, the images' size and the learning rate.
CASES = {"resnet18": (8, 64, 1e-3), "resnet50": (8, 64, 2e-4), "resnet110": (8, 16, 1e-2), "pspnet": (8, 16, 1e-4)}


def batches_for(name, steps):
    """Noise whose colour gives the class away. For PSPNet, each half of an image has its own class."""
    count, size, _ = CASES[name]
    random = np.random.default_rng(0)
    colours = random.normal(size=(CLASSES, 3))
    for _ in range(steps):
        masks = random.integers(0, CLASSES, (count, 2 if name == "pspnet" else 1, 1))
        masks = masks.repeat(size // masks.shape[1], 1).repeat(size, 2)
        images = colours[masks].transpose(0, 3, 1, 2) + random.normal(size=(count, 3, size, size))
        yield np.ascontiguousarray(images, np.float32), masks if name == "pspnet" else masks[:, 0, 0].copy()


def losses(framework, name, model, steps, device):
    optimizer = framework.optim.SGD(model.to(device).parameters(), lr=CASES[name][2], momentum=0.9, weight_decay=1e-4)
    criterion = framework.nn.CrossEntropyLoss()

    def step(images, labels):
        optimizer.zero_grad()
        output = model(images)
        loss = (
            criterion(output[0], labels) + 0.4 * criterion(output[1], labels)
            if name == "pspnet"
            else criterion(output, labels)
        )
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = hs.capture(step) if framework is hs else step
    batches = ([framework.from_numpy(array).to(device) for array in batch] for batch in batches_for(name, steps))
    return np.array([step(*batch).item() for batch in batches])


def curves(name, steps, device="cpu", noise=(0,)):
    """hangsafe's losses, then PyTorch's for each relative change to its weights."""
    torch.backends.cudnn.allow_tf32 = False
    options = {"dropout": 0.0} if name == "pspnet" else {}
    hs.manual_seed(0)
    model = getattr(hs.models, name)(CLASSES, zero_init_residual=True, **options)
    for key, value in model.state_dict().items():
        if key.endswith(".weight") and not value.any():
            value.fill_(0.1)
    start = {key: torch.from_numpy(value.numpy()) for key, value in model.state_dict().items()}
    results = [losses(hs, name, model, steps, device)]
    for change in noise:
        twin = getattr(torch_models, name)(CLASSES, **options)
        twin.load_state_dict({key: value * (1 + change) for key, value in start.items()})
        results.append(losses(torch, name, twin, steps, device if torch.cuda.is_available() else "cpu"))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(CASES))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    os.environ["HANGSAFE_TF32"] = "0"  # true float32 on a GPU, as PyTorch is given
    print("model      first five  last five  largest difference  PyTorch's own")
    for name in args.models:
        ours, theirs, nudged = curves(name, 20, args.device, noise=(0, 2**-23))
        gap, own = np.abs(ours / theirs - 1).max(), np.abs(nudged / theirs - 1).max()
        print(f"{name:10} {ours[:5].mean():10.3f} {ours[-5:].mean():10.3f} {gap:19.4%} {own:14.4%}", flush=True)


if __name__ == "__main__":
    main()
