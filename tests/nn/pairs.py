"""Builds the same module in hangsafe and in PyTorch, and compares the two."""

import numpy as np
import torch

import hangsafe as hs
from hangsafe import nn


def pair(build, device):
    """`build(nn)` in both frameworks, with the same weights. In float64, so that no tensor core rounds them."""
    torch.manual_seed(0)
    theirs = build(torch.nn).double()
    ours = build(nn).to(device, hs.float64)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    return ours, theirs


def assert_close(ours, theirs, tolerance=1e-6):
    assert ours.shape == tuple(theirs.shape)
    np.testing.assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), rtol=tolerance, atol=tolerance)


def assert_same_state(ours, theirs, tolerance=1e-6):
    state, expected = ours.state_dict(), theirs.state_dict()
    assert list(state) == list(expected)
    for key in expected:
        assert_close(state[key], expected[key], tolerance)


def snapshot(module):
    return {key: value.numpy() for key, value in module.state_dict().items()}


def assert_unchanged(module, before):
    np.testing.assert_equal(snapshot(module), before)
