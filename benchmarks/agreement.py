"""Checks hangsafe's loss and gradients, from a replayed step, against PyTorch's.

Rounding to float16 moves a deep untrained network's gradients a long way. So the reference is PyTorch in float32, and
hangsafe may be about as far from it as PyTorch's own float16 is.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from workloads import make_loss, model_and_batch

import hangsafe as hs

LOSS_SCALE = 128.0


def _loss_and_gradients(framework: Any, model: Any, images: Any, labels: Any, mixed: bool) -> tuple[float, np.ndarray]:
    for module in model.modules():
        if type(module).__name__.startswith("Dropout"):
            module.eval()
    loss = make_loss(framework, model, mixed)

    def step() -> Any:
        model.zero_grad()
        value = loss(images if mixed else images.float(), labels)
        (value * LOSS_SCALE).backward()
        return value.detach()

    if framework is hs:
        step = hs.capture(step)
        step(), step()
    value = step().item()
    gradients = [weight.grad.cpu().numpy().ravel() for _, weight in sorted(model.named_parameters())]
    return value, np.concatenate(gradients).astype(np.float64)


def check(name: str) -> dict[str, Any]:
    torch.backends.cudnn.allow_tf32 = False
    theirs, ours = model_and_batch(torch, name), model_and_batch(hs, name)
    ours[0].load_state_dict({key: value.cpu().numpy() for key, value in theirs[0].state_dict().items()})
    loss, gradients = _loss_and_gradients(torch, *theirs, mixed=False)
    errors = {}
    for framework, inputs in ((torch, theirs), (hs, ours)):
        value, got = _loss_and_gradients(framework, *inputs, mixed=True)
        errors[f"{framework.__name__}_loss_error"] = abs(value / loss - 1)
        errors[f"{framework.__name__}_gradient_error"] = np.linalg.norm(got - gradients) / np.linalg.norm(gradients)
    allowed = 1.5 * errors["torch_gradient_error"] + 0.01
    agrees = errors["hangsafe_loss_error"] < 0.005 and errors["hangsafe_gradient_error"] < allowed
    return {**errors, "agrees": bool(agrees), "gpu": hs.cuda.get_device_name()}
