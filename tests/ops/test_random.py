"""Random ops cannot match PyTorch's values, so these check their distributions, to five standard errors."""

import math

import numpy as np
import pytest

import hangsafe as hs
from hangsafe._device import backends
from hangsafe.nn import functional as F
from tests.reference import ALL_FLOATS, FLOATS, TOLERANCE, to_numpy

COUNT = 200_003


@pytest.fixture(autouse=True)
def seed():
    hs.manual_seed(0)


def assert_share(events, expected):
    assert events.mean() == pytest.approx(expected, abs=5 * math.sqrt(expected * (1 - expected) / events.size))


@pytest.mark.parametrize("dtype", ALL_FLOATS)
def test_uniform(device, dtype):
    values = to_numpy(hs.rand(COUNT, dtype=getattr(hs, dtype), device=device))
    assert values.min() >= 0
    assert values.max() < 1
    for limit in (0.125, 0.5, 0.875):
        assert_share(values < limit, limit)
    assert_share((values[1:] < 0.5) == (values[:-1] < 0.5), 0.5)


@pytest.mark.parametrize("dtype", ALL_FLOATS)
def test_normal(device, dtype):
    values = to_numpy(hs.randn(COUNT, dtype=getattr(hs, dtype), device=device))
    assert np.isfinite(values).all()
    for limit in (-3, -1, 0, 2):
        assert_share(values < limit, math.erfc(-limit / math.sqrt(2)) / 2)
    assert_share((values[1:] < 0) == (values[:-1] < 0), 0.5)


def test_a_seed_repeats_every_draw_and_draws_differ(device):
    def draws(seed):
        hs.manual_seed(seed)
        ones = hs.ones(1001, device=device)
        tensors = hs.rand(1001, device=device), hs.rand(1001, device=device), F.dropout(ones), F.dropout(ones)
        return np.stack([tensor.cpu().numpy() for tensor in tensors])

    first = draws(2**63 + 5)
    np.testing.assert_array_equal(draws(2**63 + 5), first)
    assert (draws(5) != first).any(axis=1).all()
    assert len(np.intersect1d(first[0], first[1])) < 5
    assert_share(first[2] == first[3], 0.5)


def test_random_state_restores(device):
    backend = backends.get(device)
    hs.manual_seed(2**64 - 1)
    hs.rand(3, device=device)
    state = backend.get_random_state()
    assert all(-(2**63) <= number < 2**63 for number in state)
    first = to_numpy(hs.randn(9, device=device))
    hs.manual_seed(1)
    backend.set_random_state(state)
    np.testing.assert_array_equal(to_numpy(hs.randn(9, device=device)), first)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["contiguous", "channels_last"])
def test_dropout_drops_the_same_elements_backward(device, dtype, order):
    rng = np.random.default_rng(0)
    on = {"dtype": getattr(hs, dtype), "device": device}
    x = hs.tensor(rng.uniform(1, 2, (7, 19, 33, 31)), **on).permute(order).requires_grad_()
    upstream = hs.tensor(rng.uniform(1, 2, x.shape), **on)
    y = F.dropout(x, 0.3)
    y.backward(upstream)
    kept = to_numpy(y) != 0
    assert_share(kept, 0.7)
    assert_share(kept[0] == kept[1], 0.7**2 + 0.3**2)
    np.testing.assert_allclose(to_numpy(y), to_numpy(x) * kept / 0.7, rtol=TOLERANCE[dtype])
    np.testing.assert_allclose(to_numpy(x.grad), to_numpy(upstream) * kept / 0.7, rtol=TOLERANCE[dtype])


def test_dropout_of_a_slice_under_a_broadcast_gradient(device):
    x = hs.ones(33, 65, device=device)[1:, 1::2].requires_grad_()
    y = F.dropout(x)
    y.sum().backward()
    assert_share(to_numpy(y) == 2, 0.5)
    np.testing.assert_array_equal(to_numpy(x.grad), to_numpy(y))


def test_dropout_extremes(device):
    x = hs.ones(5, device=device)
    assert F.dropout(x, 0.0).tolist() == F.dropout(x, 0.9, training=False).tolist() == [1] * 5
    assert F.dropout(x, 1.0).tolist() == [0] * 5
    assert F.dropout(x[:0]).shape == (0,)
    assert F.dropout(x[0]).item() in (0, 2)


def test_dropout2d_drops_whole_channels(device):
    y = to_numpy(F.dropout2d(hs.ones(64, 130, 3, 2, device=device), 0.75))
    assert set(y.ravel()) == {0, 4}
    assert (y == y[:, :, :1, :1]).all()
    assert_share(y[:, :, 0, 0] == 0, 0.75)


def test_random_integers(device):
    values = to_numpy(hs.randint(-2, 5, (COUNT,), device=device))
    assert (values.dtype, values.min(), values.max()) == (np.int64, -2, 4)
    for value in (-2, 0, 4):
        assert_share(values == value, 1 / 7)
    order = to_numpy(hs.randperm(1001, device=device))
    assert sorted(order) == list(range(1001))
    assert_share(order[1:] > order[:-1], 0.5)


def test_filling_a_view_at_random(device):
    x = hs.zeros(3, 20011, device=device)
    x[0].uniform_(2, 6)
    x[2].normal_(-1, 3)
    values = to_numpy(x)
    assert_share(values[0] < 3, 0.25)
    assert not values[1].any()
    assert_share(values[2] > 2, math.erfc(1 / math.sqrt(2)) / 2)
