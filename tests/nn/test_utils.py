import math

import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe import nn
from tests.nn.guards import record
from tests.nn.pairs import assert_close


def with_gradients(devices):
    """Parameters in both frameworks. The last has no gradient."""
    random = np.random.default_rng(0)
    ours, theirs = [], []
    for shape, device in zip([(3, 5, 2, 2), (7,)], devices, strict=True):
        gradient = random.standard_normal(shape).astype(np.float32)
        ours.append(nn.Parameter(hs.zeros(shape, device=device)))
        theirs.append(torch.nn.Parameter(torch.zeros(shape)))
        ours[-1].grad, theirs[-1].grad = hs.tensor(gradient, device=device), torch.tensor(gradient)
    return [*ours, nn.Parameter(hs.zeros(1))], theirs


@pytest.mark.parametrize("first", ["same", "cpu"])
@pytest.mark.parametrize("max_norm", [0.5, 1000])
@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf, "inf"])
def test_clip_by_norm(order, max_norm, first, device):
    ours, theirs = with_gradients([device if first == "same" else first, device])
    norm = nn.utils.clip_grad_norm_(iter(ours), max_norm, order)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm, order), 1e-5)
    for parameter, expected in zip(ours[:-1], theirs, strict=True):
        assert_close(parameter.grad, expected.grad, 1e-5)


def test_clip_by_value(device):
    ours, theirs = with_gradients([device, device])
    nn.utils.clip_grad_value_(ours[0], 0.3)
    torch.nn.utils.clip_grad_value_(theirs[0], 0.3)
    assert_close(ours[0].grad, theirs[0].grad)


def test_clipping_reads_nothing_back():
    ours, _ = with_gradients(["cpu", "cpu"])
    record(lambda: nn.utils.clip_grad_norm_(ours, 1.0), on_gpu=True)
    assert nn.utils.clip_grad_norm_(ours, 5.0).item() == pytest.approx(1.0, rel=1e-5)


def test_no_gradients_and_infinite_ones(device):
    parameter = nn.Parameter(hs.zeros(2, device=device))
    assert nn.utils.clip_grad_norm_(parameter, 1.0).item() == 0
    parameter.grad = hs.tensor([1.0, math.inf], device=device)
    with pytest.raises(RuntimeError, match="is inf"):
        nn.utils.clip_grad_norm_(parameter, 1.0, error_if_nonfinite=True)
    assert parameter.grad.tolist() == [1.0, math.inf]
