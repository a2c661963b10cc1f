"""Random choices while loading depend on the batch alone, so neither the workers' number nor a restart changes them."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from hangsafe._device import backends


class _Thread(threading.local):
    generator: random.Random | None = None


_thread = _Thread()


def generator() -> Any:
    """For transforms: the batch's own generator, or Python's global one outside a loader."""
    return _thread.generator or random


@contextlib.contextmanager
def seeded(seed: str) -> Iterator[None]:
    outer, _thread.generator = _thread.generator, random.Random(seed)
    try:
        yield
    finally:
        _thread.generator = outer


def seed_process(seed: str) -> int:
    """Seeds the global generators that a user's data set may draw from. Only a worker has them to itself."""
    numbers = random.Random(f"process {seed}")
    random.seed(numbers.getrandbits(64))
    np.random.seed([numbers.getrandbits(32), numbers.getrandbits(32)])
    backends.get("cpu").manual_seed(numbers.getrandbits(63))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(numbers.getrandbits(63))
    return numbers.getrandbits(32)
