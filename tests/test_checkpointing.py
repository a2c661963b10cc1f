"""Activation checkpointing and gradient accumulation give the gradients of the plain step."""

import copy
import weakref

import numpy as np
import pytest

import hangsafe as hs
from hangsafe import nn
from hangsafe.utils.checkpoint import checkpoint, checkpoint_sequential


def blocks(device):
    hs.manual_seed(0)
    layers = [each for _ in range(3) for each in (nn.Linear(6, 6), nn.Tanh(), nn.Dropout(0.3))]
    layers[3].weight = layers[0].weight
    return nn.Sequential(*layers).to(device)


def assert_same(first, second):
    for ours, expected in zip(first, second, strict=True):
        np.testing.assert_allclose(ours.numpy(), expected.numpy(), rtol=1e-5, atol=1e-6)


WAYS = {
    "whole": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "segments": lambda model, x: checkpoint_sequential(model, 3, x),
    "nested": lambda model, x: checkpoint(lambda x: model[4:](checkpoint(model[:4], x)), x),
    "closure": lambda model, x: (lambda h: checkpoint(lambda: model[2:](h)))(model[:2](x)),
    "structure": lambda model, x: checkpoint(lambda d: {"y": [model(d["x"]), d["x"], 3]}, d={"x": x})["y"][0],
}


@pytest.mark.parametrize("way", WAYS)
def test_gradients_and_dropout_are_those_of_the_plain_pass(device, way):
    results = []
    for run in (lambda model, x: model(x), WAYS[way]):
        model, x = blocks(device), hs.randn(4, 6, device=device, requires_grad=True)
        with hs.autocast(device, hs.bfloat16, enabled=way == "whole"):
            y = run(model, x)
        hs.rand(1, device=device)
        y.square().sum().backward()
        results.append([y, x.grad, *(p.grad for p in model.parameters()), hs.rand(3, device=device)])
    assert_same(*results)


def test_a_fused_block_is_checkpointed(device):
    plain = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(True), nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))
    other, x = copy.deepcopy(plain.to(device)), hs.randn(3, 2, 4, 4, device=device)
    (plain(x) * x).sum().backward()
    (checkpoint(other[2:], other[:2](x)) * x).sum().backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (plain, other)))


def test_activations_are_not_kept(device):
    inner = []

    def part(x):
        hidden = x.exp()
        inner.append(weakref.ref(hidden._array.storage))
        return hidden.sin()

    x = hs.ones(3, device=device, requires_grad=True)
    y = checkpoint(part, x)
    assert inner[0]() is None
    assert_same(hs.autograd.grad(y.sum(), x), hs.autograd.grad(part(x).sum(), x))


def test_a_part_that_changes_is_an_error():
    layers, x = [nn.Linear(2, 2)], hs.ones(2)
    y = checkpoint(lambda x: layers[0](x), x)
    layers[0] = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="did something else"):
        y.sum().backward(retain_graph=True)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an in-place op"):
        y.sum().backward()


@pytest.mark.parametrize("style", ["flag", "two steps", "loop"])
def test_a_captured_step_accumulates_and_checkpoints(device, style):
    def train(wrap, run):
        model, calls = blocks(device), []
        optimizer = hs.optim.AdamW(model.parameters(), lr=0.01)

        def gather(x):
            calls.append(None)
            (run(model, x).square().mean() / 3).backward()

        def update():
            optimizer.step()
            optimizer.zero_grad()

        micro, finish = wrap(gather), wrap(update)
        flagged = wrap(lambda x, last: (gather(x), update() if last else None))
        whole = wrap(lambda batch: ([gather(x) for x in batch], update()))
        for batch in hs.randn(8, 3, 4, 6, device=device):
            calls.clear()
            if style == "loop":
                whole(batch)
            for number, x in enumerate(() if style == "loop" else batch):
                flagged(x, number == 2) if style == "flag" else micro(x)
            if style == "two steps":
                finish()
        return list(model.parameters()), len(calls)

    (ours, calls), (expected, _) = train(hs.capture, WAYS["segments"]), train(lambda step: step, lambda m, x: m(x))
    assert_same(ours, expected)
    assert calls == (0 if device == "cuda" else 3), "the last batch must be replayed"
