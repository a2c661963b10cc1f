"""Random keys, read and assigned to, against PyTorch."""

import random

import numpy as np
import pytest
import torch

import hangsafe as hs
from tests.idioms import as_in_pytorch

SHAPE = (3, 4, 2, 5)


def random_key(rng):
    key, count = [], rng.randint(1, 2)
    for size in SHAPE[: rng.randint(0, 4)]:
        if rng.random() < 0.15:
            key.append(None)
        chosen = rng.sample(range(size), count)
        choices = [
            rng.randrange(-size, size),
            slice(None),
            slice(rng.randint(-6, 6), rng.choice([None, rng.randint(-6, 6)]), rng.randint(1, 3)),
            np.array(chosen) - rng.choice([0, size]),
            np.isin(np.arange(size), chosen),
        ]
        key.append(rng.choice(choices))
    return key + [Ellipsis] * rng.randint(0, 1)


def run(m, device, key, how):
    values = np.arange(120.0).reshape(SHAPE[::-1])
    source = m.tensor(values, device=device, requires_grad=how != "no history")
    key = tuple(m.tensor(each, device=device) if isinstance(each, np.ndarray) else each for each in key)
    out = source.permute(3, 2, 1, 0) * 1
    if how == "read":
        out = out[key]
    else:
        out[key] = -1 if how == "number" else out[key] * 3
    if how == "no history":
        return out.tolist()
    flat = out.reshape(out.numel())
    (flat * m.arange(len(flat), device=device)).sum().backward()
    return tuple(out.shape), out.tolist(), source.grad.tolist()


@pytest.mark.parametrize("how", ["read", "number", "tensor", "no history"])
def test_random_keys(device, how):
    rng = random.Random(0)
    for _ in range(150):
        key = random_key(rng)
        assert run(hs, device, key, how) == run(torch, "cpu", key, how), key


@as_in_pytorch
def test_a_tensor_of_one_integer_indexes_as_the_integer(T):
    x = T.zeros(3, 2, 4)
    for position in T.tensor([2, 0]):
        x[position][1] = position + 1
    return x, x[position, :, [0, 1, 3]], x[True], x[False].shape, 3 in x, 2 in x, reversed(x)
