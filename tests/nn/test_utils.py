import math

import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe import nn
from tests.idioms import as_in_pytorch
from tests.nn.guards import record
from tests.nn.pairs import assert_close, assert_same_state, pair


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


@pytest.mark.parametrize("layer", ["Conv2d", "ConvTranspose2d"])
@pytest.mark.parametrize("newer", [False, True])
@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_normalised_weights_match_pytorch(device, kind, newer, layer):
    ours, theirs = pair(
        lambda nn: getattr(nn.utils.parametrizations if newer else nn.utils, kind)(getattr(nn, layer)(2, 3, 2)), device
    )
    values = np.random.default_rng(0).standard_normal((2, 2, 3, 3))
    for m, module, where in ((hs, ours, device), (torch, theirs, "cpu")):
        x = m.tensor(values, device=where)
        (module(x).square().sum() + module(x).sum()).backward()
    assert_same_state(ours, theirs)
    for our, their in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(our.grad, their.grad)
    for m, module in ((hs, ours.eval()), (torch, theirs.eval())):
        utils = m.nn.utils
        (utils.parametrize.remove_parametrizations if newer else getattr(utils, f"remove_{kind}"))(module, "weight")
    assert_same_state(ours, theirs)


@as_in_pytorch
def test_vectors_padding_and_identities(T):
    layer = T.nn.Conv2d(2, 4, (1, 3), groups=2)
    T.nn.utils.vector_to_parameters(T.arange(16.0), layer.parameters())
    vector = T.nn.utils.parameters_to_vector(layer.parameters()).clone()
    padded = T.nn.utils.rnn.pad_sequence([T.ones(2), T.ones(1)], True, -1)
    return vector, padded, T.nn.init.dirac_(layer.weight, 2), T.nn.init.eye_(T.empty(2, 3))
