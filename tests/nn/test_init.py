import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe import nn

CASES = [
    ("constant_", {"val": 0.5}),
    ("ones_", {}),
    ("zeros_", {}),
    ("uniform_", {"a": -1, "b": 3}),
    ("normal_", {"mean": 2, "std": 0.5}),
    ("trunc_normal_", {"std": 0.02}),
    ("trunc_normal_", {"mean": 1, "a": 0.5, "b": 4}),
    ("xavier_uniform_", {"gain": 2}),
    ("xavier_normal_", {}),
    ("kaiming_uniform_", {"a": 2}),
    ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
    ("kaiming_normal_", {"nonlinearity": "tanh"}),
    ("orthogonal_", {"gain": 2}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_distribution_matches_pytorch(name, options, device):
    hs.manual_seed(0)
    torch.manual_seed(0)
    weight = nn.Conv2d(40, 160, 3, device=device).weight
    assert getattr(nn.init, name)(weight, **options) is weight
    assert weight.is_leaf
    expected = getattr(torch.nn.init, name)(torch.empty(weight.shape), **options).numpy()
    levels = [0.02, 0.25, 0.5, 0.75, 0.98]
    quantiles = np.quantile(weight.detach().numpy(), levels)
    np.testing.assert_allclose(quantiles, np.quantile(expected, levels), atol=0.08 * expected.std())


@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
def test_orthogonal(shape):
    singular_values = np.linalg.svd(nn.init.orthogonal_(hs.empty(shape)).numpy(), compute_uv=False)
    np.testing.assert_allclose(singular_values, 1, rtol=1e-5)


def test_truncation_far_in_a_tail():
    hs.manual_seed(0)
    values = nn.init.trunc_normal_(hs.empty(1000), a=20, b=21).numpy()
    assert values.min() >= 20
    assert values.mean() == pytest.approx(20.05, abs=0.01)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="fanout.*fan_out"):
        nn.init.kaiming_normal_(hs.empty(2, 2), mode="fanout")
    with pytest.raises(ValueError, match=r"xavier_normal_: got shape \(2,\)"):
        nn.init.xavier_normal_(hs.empty(2))
    with pytest.raises(TypeError, match="int64"):
        nn.init.normal_(hs.arange(3))
