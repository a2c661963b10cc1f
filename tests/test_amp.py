import math

import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe import nn, optim
from tests.nn.guards import record, still_holds
from tests.nn.pairs import assert_close
from tests.optim.test_optimizers import Sign

SLOPES = [math.inf, 1.0, -2.0, 3.0, math.nan, 0.5, 4.0, -1.0, 2.0, math.inf, 1.0]


class Run:
    """Two optimizers that share a scaler. Only the first one's gradient overflows."""

    def __init__(self, library, name, options, device="cpu", clip=False):
        self.library, self.device, self.clip = library, device, clip
        self.parameters = [library.nn.Parameter(library.ones(3, device=device)) for _ in range(2)]
        self.optimizers = [getattr(library.optim, name)([p], lr=0.1, **options) for p in self.parameters]
        self.scaler = library.amp.GradScaler(device, init_scale=64.0, growth_factor=4.0, growth_interval=2)

    def step(self, slope):
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        first, second = self.parameters
        self.scaler.scale((first * slope + second * second).sum()).backward()
        if self.clip:
            self.scaler.unscale_(self.optimizers[0])
            self.library.nn.utils.clip_grad_norm_(first, 2.0)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9, "dampening": 0.5}), ("AdamW", {})])
def test_scaling_and_skipping_match_pytorch(name, options, clip, captured, device):
    ours, theirs = Run(hs, name, options, device, clip), Run(torch, name, options, clip=clip)
    step = hs.capture(ours.step) if captured else ours.step
    for slope in SLOPES:
        step(hs.tensor(slope, device=device))
        theirs.step(torch.tensor(slope))
        assert ours.scaler.state_dict() == theirs.scaler.state_dict()
        for parameter, expected in zip(ours.parameters, theirs.parameters, strict=True):
            assert_close(parameter, expected, 1e-5)


def test_a_step_reads_nothing_back_and_can_be_replayed():
    run, slope = Run(hs, "SGD", {}, clip=True), hs.tensor(1.0)
    recorded = record(lambda: run.step(slope), on_gpu=True)
    assert still_holds(recorded)
    run.scaler.load_state_dict({**run.scaler.state_dict(), "growth_interval": 7})
    assert not still_holds(recorded)


@pytest.mark.parametrize("steps_before", [0, 4])
def test_loading_reaches_a_captured_step(steps_before, device):
    run, slope = Run(hs, "SGD", {}, device), hs.tensor(1.0, device=device)
    step = hs.capture(run.step)
    for _ in range(steps_before):
        step(slope)
    run.scaler.load_state_dict({**run.scaler.state_dict(), "scale": 8.0, "_growth_tracker": 1})
    step(slope)
    assert run.scaler.get_scale() == 32.0


def test_the_scale_never_grows_to_infinity(device):
    parameter = nn.Parameter(hs.ones((), device=device))
    optimizer, scaler = optim.SGD([parameter]), hs.amp.GradScaler(init_scale=2.0**127, growth_interval=1)
    scaler.scale(parameter * 1e-3).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**127
    scaler.update(new_scale=4.0)
    assert scaler.get_scale() == 4.0


@pytest.mark.parametrize("enabled", [True, False])
def test_float16_gradients_survive_only_with_scaling(enabled, device):
    model = nn.Linear(8, 8, bias=False, device=device)
    nn.init.zeros_(model.weight)
    optimizer, scaler = optim.SGD(model.parameters(), lr=1e8), hs.amp.GradScaler(enabled=enabled)
    with hs.amp.autocast(device, dtype=hs.float16):
        loss = model(hs.ones(1, 8, device=device)).float().sum() * 1e-8
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    np.testing.assert_allclose(model.weight.detach().numpy(), -1 if enabled else 0, rtol=1e-3)


def test_a_users_optimizer_is_skipped_too(device):
    parameter = nn.Parameter(hs.ones((), device=device))
    optimizer, scaler = Sign([parameter], lr=0.25), hs.amp.GradScaler()
    for slope in (math.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale(parameter * slope).backward()
        scaler.step(optimizer)
        scaler.update()
    assert parameter.item() == 0.75


def test_calls_out_of_order_say_what_is_missing():
    parameter = nn.Parameter(hs.ones(()))
    optimizer, scaler = optim.SGD([parameter]), hs.amp.GradScaler()
    with pytest.raises(RuntimeError, match="no loss has been scaled"):
        scaler.step(optimizer)
    scaler.scale(parameter).backward()
    with pytest.raises(RuntimeError, match=r"scaler.step\(optimizer\) first"):
        scaler.update()
    scaler.step(optimizer)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=r"update\(\) first"):
            call(optimizer)


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="initial_scale.*init_scale"):
        hs.amp.GradScaler(initial_scale=1)
    with pytest.raises(ValueError, match="backoff_factor=2"):
        hs.amp.GradScaler(backoff_factor=2)
    with pytest.raises(ValueError, match="disabled scaler"):
        hs.amp.GradScaler().load_state_dict(hs.amp.GradScaler(enabled=False).state_dict())
