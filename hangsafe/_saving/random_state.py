"""The state of every global random generator that a training script is likely to draw from."""

from __future__ import annotations

import random
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from hangsafe._device import backends
from hangsafe._device.backends import seeding


def get() -> dict[str, Any]:
    name, words, *rest = np.random.get_state()
    state: dict[str, Any] = {
        "devices": {str(backends.device_of(backend)): backend.get_random_state() for backend in backends.in_use()},
        "loaders": seeding.loaders,
        "python": random.getstate(),
        "numpy": (name, np.asarray(words).tolist(), *rest),
    }
    if torch := sys.modules.get("torch"):  # a PyTorch data set draws from it
        state["torch"] = torch.get_rng_state().numpy()
    return state


def restore(state: Mapping[str, Any], run: object) -> None:
    for backend in backends.in_use():
        if (saved := state["devices"].get(str(backends.device_of(backend)))) is not None:
            backend.set_random_state(saved)
    seeding.loaders = state.get("loaders")
    if seeding.loaders is None:  # and only that run goes on in the old way
        weakref.finalize(run, lambda: setattr(seeding, "loaders", seeding.loaders or 0))
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.from_numpy(np.asarray(state["torch"])))
