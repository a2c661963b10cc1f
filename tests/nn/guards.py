"""Records a step as `hs.capture` does, to see without a GPU what it declares."""

from types import SimpleNamespace
from unittest import mock

from hangsafe._base import capturing
from hangsafe._device.cpu import array


def record(step, on_gpu=False):
    recorded = capturing.CapturedStep()
    if on_gpu:
        recorded.note_gpu(object())
    capturing.thread.step = recorded
    try:
        # CPU tensors stand in for a GPU's here, so they may be written.
        with mock.patch.object(array, "capturing", SimpleNamespace(refuse=lambda *_: None)):
            step()
    finally:
        capturing.thread.step = None
    return recorded


def still_holds(recorded):
    """Whether the next call could replay the recorded step."""
    return all(_same(getattr(owner, name), value) for owner, name, value in recorded.guards.values())


def _same(now, then):
    return now is then or (not hasattr(now, "shape") and not hasattr(then, "shape") and now == then)
