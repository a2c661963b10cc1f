"""The training steps that benchmarks/train.py times, written once for hangsafe and PyTorch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Workload(NamedTuple):
    batch: int
    size: int  # of an image's side, or of a text
    classes: int
    is_dense: bool = False  # a label for each pixel
    network: str | None = None  # in networks.py; else the model is in hangsafe.models and torch_models.py
    dtype: str = "float16"
    is_text: bool = False
    optimizer: str = "SGD"


WORKLOADS = {
    "resnet50": Workload(208, 224, 1000),
    "resnet110": Workload(128, 32, 10),
    "pspnet": Workload(8, 480, 19, is_dense=True),
    "gpt2": Workload(16, 1024, 50304, network="GPT2", dtype="bfloat16", is_text=True, optimizer="AdamW"),
    "vit": Workload(128, 224, 1000, network="ViT", dtype="bfloat16", optimizer="AdamW"),
    "llama": Workload(16, 1024, 32000, network="Llama", dtype="bfloat16", is_text=True, optimizer="AdamW"),
    "efficientnet": Workload(128, 224, 1000, network="EfficientNet", dtype="bfloat16"),
    "unet": Workload(16, 256, 8, is_dense=True, network="UNet", dtype="bfloat16"),
}
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}
_OPTIONS = {"SGD": SGD, "AdamW": {"lr": 1e-4}}


def random_batch(name: str, batch: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Tokens, or float16 images in NHWC, and their labels."""
    work, random = WORKLOADS[name], np.random.default_rng(0)
    batch, size = batch or work.batch, work.size
    if work.is_text:
        return random.integers(0, work.classes, (batch, size)), random.integers(0, work.classes, batch * size)
    images = random.standard_normal((batch, size, size, 3), np.float32).astype(np.float16)
    return images, random.integers(0, work.classes, (batch, size, size) if work.is_dense else batch)


def networks(framework: Any) -> dict[str, Any]:
    if framework.__name__ == "torch":
        return vars(importlib.import_module("networks"))
    path, names = Path(__file__).with_name("networks.py"), {"__name__": "networks"}
    source = path.read_text().replace("import torch", "import hangsafe as torch").replace("from torch", "from hangsafe")
    exec(compile(source, path, "exec"), names)
    return names


def model_and_batch(framework: Any, name: str, batch: int | None = None) -> tuple[Any, Any, Any]:
    """`framework` is the hangsafe or the torch module."""
    work, models = WORKLOADS[name], "torch_models" if framework.__name__ == "torch" else "hangsafe.models"
    make = networks(framework)[work.network] if work.network else getattr(importlib.import_module(models), name)
    framework.manual_seed(0)
    model = make(num_classes=work.classes).to("cuda", memory_format=framework.channels_last)
    inputs, labels = (framework.tensor(values, device="cuda") for values in random_batch(name, batch))
    return model, inputs if work.is_text else inputs.permute(0, 3, 1, 2).to(getattr(framework, work.dtype)), labels


def make_loss(framework: Any, name: str, model: Any, mixed: bool = True) -> Callable[[Any, Any], Any]:
    cross_entropy, dtype = framework.nn.functional.cross_entropy, getattr(framework, WORKLOADS[name].dtype)

    def loss(inputs: Any, labels: Any) -> Any:
        with framework.autocast("cuda", dtype=dtype, enabled=mixed):
            logits = model(inputs)
            if isinstance(logits, tuple):
                return cross_entropy(logits[0], labels) + 0.4 * cross_entropy(logits[1], labels)
            return cross_entropy(logits, labels)

    return loss


def make_step(framework: Any, name: str, model: Any, loss: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    work = WORKLOADS[name]
    options: dict[str, Any] = dict(_OPTIONS[work.optimizer])
    if framework.__name__ == "torch":  # its fused optimizers are its fastest, and let loss scaling run with no sync
        options |= {"fused": True} | ({"capturable": True} if work.optimizer == "AdamW" else {})
    optimizer = getattr(framework.optim, work.optimizer)(model.parameters(), **options)
    # The scale is low enough that no step is skipped.
    scaler = framework.amp.GradScaler(init_scale=128.0, enabled=work.dtype == "float16")

    def step(inputs: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        value = loss(inputs, labels)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        return value.detach()

    return step
