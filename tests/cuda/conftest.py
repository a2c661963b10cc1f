"""Fixtures for the tests of fusion."""

import pytest

import hangsafe as hs
from hangsafe._device.cuda import cublas
from hangsafe._device.cuda.fusion import deferring, launching


@pytest.fixture
def fuse_small_ops(monkeypatch):
    monkeypatch.setattr(deferring, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(cublas, "SHORTEST_PLANNED", 16)
    hs.manual_seed(0)


@pytest.fixture
def groups(monkeypatch):
    launched, launch = [], launching.launch
    monkeypatch.setattr(launching, "launch", lambda *args: launched.append(args[1]) or launch(*args))
    return launched
