"""Checks hangsafe's loss and each parameter's gradient, from a replayed step, against PyTorch's.

The reference is PyTorch in float32, and hangsafe may be about as far from it as PyTorch's own mixed precision is.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from workloads import WORKLOADS, make_loss, model_and_batch

import hangsafe as hs

LOSS_SCALE = 128.0
Gradients = dict[str, np.ndarray]


def _condition(model: Any) -> None:
    """Gives norms weights that matter, and biases that leave most ReLUs open.

    As it is initialised, a deep network with batch norms turns rounding into an error as large as the gradient, which
    would hide any fault.
    """
    for module in model.modules():
        if "Norm" in type(module).__name__:
            torch.nn.init.uniform_(module.weight, 0.3, 0.6)
            if getattr(module, "bias", None) is not None:
                torch.nn.init.uniform_(module.bias, 0.6, 1.2)


def _loss_and_gradients(
    framework: Any, name: str, model: Any, inputs: Any, labels: Any, mixed: bool
) -> tuple[float, Gradients]:
    for module in model.modules():
        if type(module).__name__.startswith("Dropout"):
            module.eval()
    loss = make_loss(framework, name, model, mixed)
    if not WORKLOADS[name].is_text:  # images of noise all pool to the same features, which a norm cannot tell apart
        tints = np.random.default_rng(0).integers(-2, 3, (len(inputs), 3, 1, 1))
        inputs = (inputs + framework.tensor(tints, device="cuda")).to(inputs.dtype if mixed else framework.float32)

    def step() -> Any:
        model.zero_grad()
        value = loss(inputs, labels)
        (value * LOSS_SCALE).backward()
        return value.detach()

    if framework is hs:
        step = hs.capture(step)
        step(), step()
    return step().item(), {key: weight.grad.cpu().numpy() for key, weight in model.named_parameters()}


def _errors(got: Gradients, expected: Gradients) -> dict[str, float]:
    """Relative to each gradient's own size, or for one that is all but zero, to a tenth of the usual size."""

    def size(values: np.ndarray) -> float:
        return float(np.sqrt(np.mean(np.square(values))))

    sizes = {key: size(values) for key, values in expected.items()}
    least = float(np.median(list(sizes.values()))) / 10
    return {key: size(got[key] - values) / max(sizes[key], least) for key, values in expected.items()}


def check(name: str) -> dict[str, Any]:
    torch.backends.cudnn.allow_tf32 = False
    batch = max(WORKLOADS[name].batch // 4, 8)
    theirs, ours = (model_and_batch(framework, name, batch) for framework in (torch, hs))
    _condition(theirs[0])
    ours[0].load_state_dict({key: value.cpu().numpy() for key, value in theirs[0].state_dict().items()})
    loss, expected = _loss_and_gradients(torch, name, *theirs, mixed=False)
    peer = _errors(_loss_and_gradients(torch, name, *theirs, mixed=True)[1], expected)
    del theirs
    torch.cuda.empty_cache()
    value, gradients = _loss_and_gradients(hs, name, *ours, mixed=True)
    own, loss_error = _errors(gradients, expected), abs(value / loss - 1)
    # One small gradient's error is a matter of luck, so each is held to the peer's worst among those of its kind.
    kinds = {key: (key.rpartition(".")[2], values.shape) for key, values in expected.items()}
    allowed = {key: 2 * max(peer[other] for other in peer if kinds[other] == kinds[key]) + 0.02 for key in peer}
    worst = max(own, key=lambda key: own[key] / allowed[key])
    return {
        "hangsafe_loss_error": loss_error,
        "hangsafe_gradient_error": float(np.median(list(own.values()))),
        "torch_gradient_error": float(np.median(list(peer.values()))),
        "nearest_to_failing": {"parameter": worst, "error": own[worst], "allowed": allowed[worst]},
        "agrees": loss_error < 0.002 and all(own[key] < allowed[key] for key in own),
        "gpu": hs.cuda.get_device_name(),
    }
