"""Random choices while loading depend on the batch alone, so neither the workers' number nor a restart changes them."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

import hangsafe as hs
from hangsafe._device import backends
from hangsafe._device.backends import seeding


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


class LoaderSeed:
    """What a loader's order and random choices follow from: the seed that it was given, or else the global one."""

    def __init__(self, given: int | None, generator: Any) -> None:
        self.value = given or 0
        self.first_epoch: int | None = None if given is not None else 0  # that `value` serves. None if it serves all
        self._generator = generator
        self._seeding: int | None = None  # the call of `manual_seed` that `value` comes from
        self._number = seeding.loaders
        if seeding.loaders is not None:
            seeding.loaders += 1

    def renew(self, epoch: int, is_shared: bool) -> None:
        """Before an epoch. Ranks that share the data need one order, and their global seeds may differ."""
        if self.first_epoch is None:
            return
        is_new = self._seeding is None
        if self._generator is not None:
            if is_new or epoch != self.first_epoch:
                self.value, self.first_epoch = int(numbers(self._generator).integers(2**63)), epoch
        elif is_shared or seeding.loaders is None:
            self.value, self.first_epoch = 0, None
        elif self._seeding != seeding.calls:
            key = backends.get("cpu").get_random_state()[0]
            self.value = random.Random(f"loader {key} {self._number}").getrandbits(63)
            self.first_epoch = 0 if is_new else epoch
        self._seeding = seeding.calls

    def load(self, value: int, first_epoch: int | None) -> None:
        self.value, self.first_epoch, self._seeding = value, first_epoch, seeding.calls

    def for_epoch(self, epoch: int) -> list[int]:
        return [self.value, (epoch - (self.first_epoch or 0)) % 2**32]


def numbers(generator: Any = None) -> np.random.Generator:
    """For one draw of an `hs.Generator`, or of the CPU's global one."""
    return np.random.default_rng(hs.randint(2**53, (), generator=generator).item())  # type: ignore[call-arg]


def seed_process(seed: str) -> int:
    """Seeds the global generators that a user's data set may draw from. Only a worker has them to itself."""
    source = random.Random(f"process {seed}")
    random.seed(source.getrandbits(64))
    np.random.seed([source.getrandbits(32), source.getrandbits(32)])
    backends.get("cpu").manual_seed(source.getrandbits(63))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(source.getrandbits(63))
    return source.getrandbits(32)
