"""Comparing a step that fuses with the same ops one by one."""

import copy

import numpy as np

import hangsafe as hs


def randn(*shape, dtype=hs.float32):
    return hs.randn(*shape).to("cuda", dtype)


def assert_close(got, expected, tolerance):
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in expected]
    for position, pair in enumerate(zip(got, expected, strict=True)):
        ours, theirs = (x.detach().double().cpu().numpy() for x in pair)
        allowed = tolerance * (np.abs(theirs) + np.sqrt(np.mean(theirs**2)) + 0.05)
        assert (np.abs(ours - theirs) <= allowed).all(), f"result {position} is off by {np.abs(ours - theirs).max()}"


def check(function, *inputs, tolerance=1e-5):
    """The results and gradients of a rehearsal, a capture and a replay."""

    def step(*tensors):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        out = function(*leaves)
        if out.requires_grad:
            out.backward(out.detach().cos())
        return [out.detach(), *[x.grad for x in leaves if x.grad is not None]]

    expected, captured = step(*inputs), hs.capture(step)
    for _ in range(3):
        assert_close(captured(*inputs), expected, tolerance)


def train_both(model, loss, *batch, dtype, tolerance):
    def step_of(model):
        def step(*batch):
            model.zero_grad()
            with hs.autocast("cuda", dtype=dtype):
                value = loss(model, *batch)
            value.backward()
            return [value.detach(), *[weight.grad for weight in model.parameters()]]

        return step

    expected, captured = step_of(copy.deepcopy(model))(*batch), hs.capture(step_of(model))
    for _ in range(3):
        assert_close(captured(*batch), expected, tolerance)
