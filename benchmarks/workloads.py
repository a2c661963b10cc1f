"""The training steps that benchmarks/train.py times, written once for hangsafe and PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Workload(NamedTuple):
    batch: int
    size: int
    classes: int
    is_dense: bool = False  # a label for each pixel


WORKLOADS = {
    "resnet50": Workload(208, 224, 1000),
    "resnet110": Workload(128, 32, 10),
    "pspnet": Workload(8, 480, 19, is_dense=True),
}
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}


def random_batch(name: str) -> tuple[np.ndarray, np.ndarray]:
    """float16 images, NHWC, and their labels."""
    batch, size, classes, is_dense = WORKLOADS[name]
    random = np.random.default_rng(0)
    images = random.standard_normal((batch, size, size, 3), np.float32).astype(np.float16)
    return images, random.integers(0, classes, (batch, size, size) if is_dense else batch)


def model_and_batch(framework: Any, name: str) -> tuple[Any, Any, Any]:
    """`framework` is the hangsafe or the torch module."""
    if framework.__name__ == "torch":
        import torch_models as models
    else:
        models = framework.models
    framework.manual_seed(0)
    model = getattr(models, name)(num_classes=WORKLOADS[name].classes).to("cuda", memory_format=framework.channels_last)
    images, labels = (framework.tensor(values, device="cuda") for values in random_batch(name))
    return model, images.permute(0, 3, 1, 2), labels


def make_loss(framework: Any, model: Any, mixed: bool = True) -> Callable[[Any, Any], Any]:
    cross_entropy = framework.nn.functional.cross_entropy

    def loss(images: Any, labels: Any) -> Any:
        with framework.autocast("cuda", dtype=framework.float16, enabled=mixed):
            logits = model(images)
            if isinstance(logits, tuple):
                return cross_entropy(logits[0], labels) + 0.4 * cross_entropy(logits[1], labels)
            return cross_entropy(logits, labels)

    return loss


def make_step(framework: Any, model: Any, loss: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    # PyTorch's fused optimizer is its fastest, and the one that lets loss scaling run with no sync.
    fused = {"fused": True} if framework.__name__ == "torch" else {}
    optimizer = framework.optim.SGD(model.parameters(), **SGD, **fused)
    scaler = framework.amp.GradScaler(init_scale=128.0)  # low enough that no step is skipped

    def step(images: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        value = loss(images, labels)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        return value.detach()

    return step
