"""Runs a piece of PyTorch code, written once as a function of the library, on both libraries."""

import numpy as np
import pytest
import torch

import hangsafe as hs


def plain(value):
    if isinstance(value, torch.Tensor | hs.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return [[key, plain(item)] for key, item in value.items()]
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    return value


def approximately(value):
    if isinstance(value, list):
        return [approximately(item) for item in value]
    return pytest.approx(value, rel=1e-5, abs=1e-7) if isinstance(value, float) else value


def as_in_pytorch(idiom):
    """Makes a test that both give the same result."""

    @pytest.mark.filterwarnings("ignore")
    def test():
        assert plain(idiom(hs)) == approximately(plain(idiom(torch)))

    return test
