"""In-place ops on tensors that share memory, with and without history."""

import random

import numpy as np
import pytest
import torch

import hangsafe as hs
from hangsafe import nn

VIEWS = [
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[0],
    lambda x: x[None],
    lambda x: x.transpose(0, -1),
    lambda x: x.view(-1),
    lambda x: x.flatten(1),
    lambda x: x.reshape(x.shape[0], -1, x.shape[-1]),
]
WRITES = [
    lambda x, w: x.mul_(w),
    lambda x, w: x.add_(w * 3),
    lambda x, w: x.relu_(),
    lambda x, w: x.copy_(w),
    lambda x, w: x.zero_(),
    lambda x, w: x.mul_(2),
    lambda x, w: x.__setitem__(0, x[-1].sum() * w),
    lambda x, w: x.__setitem__(0, x[0].__iadd__(w)),
]


def run_both(seed, device):
    """A random program over views of one tensor, which is channels-last here as a convolution's result is."""
    choose, values = random.Random(seed), np.random.default_rng(seed).standard_normal((2, 3, 2, 4))
    tracked, has_history = choose.random() < 0.6, choose.random() < 0.8
    sides = []
    for m, where in ((torch, "cpu"), (hs, device)):
        x = m.tensor(values, device=where, requires_grad=tracked and has_history)
        w = m.tensor(0.7, dtype=m.float64, device=where, requires_grad=has_history)
        layout = hs.channels_last if m is hs and seed % 2 else m.contiguous_format
        sides.append(([x, w], [x.clone(memory_format=layout)]))
    (_, theirs), (_, ours) = sides
    for _ in range(10):
        number, kind = choose.randrange(len(theirs)), choose.random()
        if kind < 0.5:
            view = choose.choice(VIEWS)
            try:
                made = view(theirs[number])
            except (RuntimeError, IndexError):
                continue
            if made._base is not None and made.numel():
                theirs.append(made)
                ours.append(view(ours[number]))
        elif kind < 0.9 and theirs[number].ndim:
            write = choose.choice(WRITES)
            try:
                write(theirs[number], sides[0][0][1])
            except RuntimeError:
                break  # PyTorch takes a view whose base has gained a history for a leaf
            write(ours[number], sides[1][0][1])
        elif len(theirs) > 1:
            del theirs[number], ours[number]
    assert [x.requires_grad for x in ours] == [x.requires_grad for x in theirs]
    for our, their in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(our.numpy(), their.detach().numpy(), rtol=1e-12)
    return sides


def test_random_programs_match_pytorch(device):
    compared = 0
    for seed in range(100 if device == "cpu" else 40):
        sides = run_both(seed, device)
        losses = [sum((x * x).sum() * (n + 1) for n, x in enumerate(tensors)) for _, tensors in sides]
        try:
            losses[0].backward()
        except RuntimeError:
            continue  # PyTorch has overwritten a value that it needs, or there is no history
        losses[1].backward()
        compared += 1
        for their, our in zip(sides[0][0], sides[1][0], strict=True):
            expected = 0 if their.grad is None else their.grad.numpy()
            np.testing.assert_allclose(0 if our.grad is None else our.grad.numpy(), expected, atol=1e-9, err_msg=seed)
    assert compared > 15


def test_an_expanded_view_follows_a_write(device):
    x = hs.tensor([1.0, 2.0], device=device, requires_grad=True)
    y = x * 1
    wide = y.expand(3, 2)
    y[:1].mul_(5)
    wide.sum().backward()
    assert x.grad.tolist() == [15, 3]


def test_a_view_of_a_leaf_is_written_only_without_grad(device):
    weight = nn.Conv2d(2, 2, 3, device=device).weight
    for view in weight[0], weight.flatten():
        with pytest.raises(RuntimeError, match="view of a leaf"):
            view.mul_(2)
    with hs.no_grad():
        weight.view(2, -1)[0] = 0
    assert (weight == 0).sum().item() == 18


def test_a_flattened_weight_follows_the_optimizer(device):
    layer = nn.Conv2d(2, 2, 3, device=device)
    flat, optimizer = layer.weight.detach().flatten(), hs.optim.SGD(layer.parameters(), lr=1)

    @hs.capture
    def step(x):
        optimizer.zero_grad()
        layer(x).sum().backward()
        optimizer.step()

    for _ in range(5):
        step(hs.ones(1, 2, 3, 3, device=device))
        assert flat.tolist() == layer.weight.numpy().ravel().tolist()


def test_what_pytorch_copies_stays_a_copy(device):
    images = hs.ones(2, 3, 2, 2, device=device).contiguous(hs.channels_last)
    images.transpose(0, 1).flatten().zero_()
    images[0, 0].T.flatten().zero_()
    assert images.sum().item() == 24


def test_a_write_cannot_lose_a_backward_of_ones_own():
    class Reverse(hs.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, grad: -grad)

    y = hs.ones(2, requires_grad=True) * 2
    with pytest.raises(RuntimeError, match="autograd.Function"):
        Reverse.apply(y).add_(1)
