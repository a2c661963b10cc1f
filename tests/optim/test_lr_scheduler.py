import functools
import tempfile

import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe.optim import lr_scheduler
from tests.idioms import as_in_pytorch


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


def own_schedule(m, optimizer, last_epoch=-1):
    class Halving(m._LRScheduler):
        def __init__(self, optimizer, period, last_epoch):
            self.period = period
            super().__init__(optimizer, last_epoch)

        def get_lr(self):
            return [base * 0.5 ** (self.last_epoch / self.period) for base in self.base_lrs]

    return Halving(optimizer, 4, last_epoch)


# Each is made from a library's lr_scheduler, an optimizer, and perhaps `last_epoch`.
SCHEDULES = {
    "step": lambda m, o, *last: m.StepLR(o, 3, 0.5, *last),
    "milestones": lambda m, o, *last: m.MultiStepLR(o, [0, 2, 7, 7.0], 0.5, *last),
    "constant": lambda m, o, *last: m.ConstantLR(o, 0.25, 7, *last),
    "linear": lambda m, o, *last: m.LinearLR(o, 0.1, 0.9, 8, *last),
    "exponential": lambda m, o, *last: m.ExponentialLR(o, 0.9, *last),
    "cosine": lambda m, o, *last: m.CosineAnnealingLR(o, 9, 0.001, *last),
    "polynomial": lambda m, o, *last: m.PolynomialLR(o, 9, 0.9, *last),
    "lambda": lambda m, o, *last: m.LambdaLR(o, [lambda step: 1 / (step + 1), lambda step: 2], *last),
    "multiplicative": lambda m, o, *last: m.MultiplicativeLR(o, lambda step: 0.9, *last),
    "restarts": lambda m, o, *last: m.CosineAnnealingWarmRestarts(o, 2, 2, 0.01, *last),
    "one cycle": lambda m, o, last=-1: m.OneCycleLR(o, [0.5, 0.2], 20, last_epoch=last),
    "three phases": lambda m, o, last=-1: m.OneCycleLR(
        o, 1, 20, three_phase=True, anneal_strategy="linear", last_epoch=last
    ),
    "cyclic": lambda m, o, last=-1: m.CyclicLR(o, 0.1, [0.5, 0.2], 2, 3, "triangular2", last_epoch=last),
    "own": own_schedule,
}
COMBINED = {
    "sequential": lambda m, o: m.SequentialLR(o, [m.LinearLR(o, 0.1, 1, 3), m.CosineAnnealingLR(o, 12)], [3]),
    "chained": lambda m, o: m.ChainedScheduler([m.ConstantLR(o, 0.5, 6), m.ExponentialLR(o, 0.9)]),
}


def through_a_file(T, state):
    with tempfile.TemporaryDirectory() as folder:
        T.save(state, f"{folder}/state")
        return T.load(f"{folder}/state", weights_only=False)


@pytest.mark.parametrize("name", [*SCHEDULES, *COMBINED])
def test_rates_are_pytorchs_when_set_by_hand_and_resumed(name):
    def run(T):
        make = functools.partial((SCHEDULES | COMBINED)[name], T.optim.lr_scheduler)
        first, resumed = make(optimizer_for(T)), make(optimizer_for(T))
        seen = [rates(first, 4)]
        first.optimizer.param_groups[0]["lr"] = 0.03
        seen.append(rates(first, 2))
        resumed.optimizer.load_state_dict(first.optimizer.state_dict())
        resumed.load_state_dict(through_a_file(T, first.state_dict()))
        return [*seen, rates(resumed, 8), resumed.optimizer.param_groups[1]["momentum"]]

    as_in_pytorch(run)()


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("last_epoch", [(), (0,), (2,)])
def test_a_second_schedule_starts_as_in_pytorch(name, last_epoch):
    def run(T):
        make = functools.partial(SCHEDULES[name], T.optim.lr_scheduler, optimizer_for(T))
        return rates(make(), 3), rates(make(*last_epoch), 6)

    as_in_pytorch(run)()


@pytest.mark.parametrize("name", SCHEDULES)
def test_pytorchs_state_loads(name):
    ours, theirs = (SCHEDULES[name](T.optim.lr_scheduler, optimizer_for(T)) for T in (hs, torch))
    rates(theirs, 5)
    ours.load_state_dict(theirs.state_dict())
    np.testing.assert_allclose(rates(ours, 8), rates(theirs, 8), atol=1e-12)


@as_in_pytorch
def test_an_epoch_may_be_given(T):
    seen, m = [], T.optim.lr_scheduler
    for schedule in m.CosineAnnealingWarmRestarts(optimizer_for(T), 2, 2), m.StepLR(optimizer_for(T), 2):
        for epoch in (0.5, 2.25, 7):
            schedule.step(epoch)
            seen.append(schedule.get_last_lr())
    return seen


@as_in_pytorch
def test_a_plateau_lowers_the_rate(T):
    seen = []
    for mode in ("min", "max"):
        optimizer = optimizer_for(T)
        schedule = T.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, 0.5, 1, 0.1, cooldown=1, min_lr=[0, 0.2])
        for value in (5.0, 4.0, 3.9, 4.5, 3.8, 6.0, 6.0, 6.0, 1.0, 1.0, 1.0, 1.0):
            schedule.step(T.tensor(value))
            schedule.load_state_dict(through_a_file(T, schedule.state_dict()))
            seen.append([group["lr"] for group in optimizer.param_groups])
    return seen


def test_the_state_of_version_0_1_gives_its_rates():
    schedule = lr_scheduler.CosineAnnealingLR(optimizer_for(hs), 8, 0.1, warmup=4)
    expected = rates(lr_scheduler.CosineAnnealingLR(optimizer_for(hs), 8, 0.1, warmup=4), 8)
    schedule.load_state_dict({"last_epoch": 2, "base_lrs": [1.0, 0.5]})
    assert rates(schedule, 6).tolist() == expected[2:].tolist()
    assert expected[:, 0] == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.8682, 0.55, 0.2318], abs=1e-4)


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
