import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe.optim import lr_scheduler


def optimizer_for(framework, device="cpu"):
    first, second = (framework.zeros(1, requires_grad=True, device=device) for _ in range(2))
    return framework.optim.SGD([{"params": [first]}, {"params": [second], "lr": 0.5}], lr=1.0)


def rates(scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(scheduler.get_last_lr())
        scheduler.optimizer.step()
        scheduler.step()
    return np.array(seen)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("StepLR", (3, 0.5)),
        ("MultiStepLR", ([2, 7, 7],)),
        ("CosineAnnealingLR", (9, 0.01)),
        ("PolynomialLR", (9, 0.9)),
        ("LambdaLR", (lambda step: 1 / (step + 1),)),
    ],
)
def test_rates_and_state_are_pytorchs(name, arguments):
    ours, resumed = (getattr(lr_scheduler, name)(optimizer_for(hs), *arguments) for _ in range(2))
    theirs = getattr(torch.optim.lr_scheduler, name)(optimizer_for(torch), *arguments)
    np.testing.assert_allclose(rates(ours, 5), rates(theirs, 5))
    resumed.load_state_dict(theirs.state_dict())
    np.testing.assert_allclose(rates(resumed, 8), rates(theirs, 8))


def test_warm_up_counts_towards_the_total():
    scheduler = lr_scheduler.PolynomialLR(optimizer_for(hs), 8, warmup=4)
    assert rates(scheduler, 10)[:, 0].tolist() == [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25, 0, 0]
    with pytest.raises(ValueError, match="warmup=8, expected fewer steps than T_max=8"):
        lr_scheduler.CosineAnnealingLR(optimizer_for(hs), 8, warmup=8)


@pytest.mark.parametrize("inside", [False, True])
def test_a_captured_step_follows_the_schedule(inside, device):
    optimizer = optimizer_for(hs, device)
    (weight,) = optimizer.param_groups[0]["params"]
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)

    @hs.capture
    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
        if inside:
            scheduler.step()

    for _ in range(6):
        step()
        if not inside:
            scheduler.step()
    assert (weight.item(), scheduler.last_epoch) == (-(2 - 2**-5), 6)


def test_a_subclass_in_pytorchs_style_is_pointed_to_lambda_lr():
    with pytest.raises(TypeError, match="Poly: get_lr is not supported.*LambdaLR"):
        type("Poly", (lr_scheduler.LRScheduler,), {"get_lr": lambda self: [0.1]})
