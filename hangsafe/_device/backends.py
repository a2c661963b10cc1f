"""Devices, and the back end of each."""

from __future__ import annotations

import functools
import threading
from typing import TYPE_CHECKING

from hangsafe._base.checks import keywords, option

if TYPE_CHECKING:
    from hangsafe._device.interface import Backend


class device:
    """Where a tensor lives: "cpu", "cuda" for the current GPU, or "cuda:1"."""

    __slots__ = ("type", "index")

    type: str
    index: int | None

    @keywords
    def __init__(self, type: str | int | device, index: int | None = None) -> None:
        if isinstance(type, device):
            type = str(type)
        elif isinstance(type, int):
            type = f"cuda:{type}"
        elif not isinstance(type, str):
            raise TypeError(f"device: got {type!r}, expected a name such as 'cpu' or 'cuda:0'")
        name = type if index is None else f"{type}:{index}"
        kind, colon, number = name.partition(":")
        if kind == "meta":
            raise ValueError("device: 'meta' is not supported. Build the model on the CPU, and then move it.")
        option("device", "type", kind, ("cpu", "cuda"))
        if colon and not (number.isascii() and number.isdigit()):
            raise ValueError(f"device: got {name!r}, expected an index of 0 or more after the colon, as in 'cuda:0'")
        self.type = kind
        self.index = int(number) if colon else None

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and (self.type, self.index) == (other.type, other.index)

    def __hash__(self) -> int:
        return hash((self.type, self.index))


DeviceLike = str | int | device | None


class _Seeding:
    calls = 0  # of `manual_seed`
    # How many loaders have been made since, which gives each an order of its own. None in a run that was resumed
    # from version 0.1, where all had the seed 0.
    loaders: int | None = 0


seeding = _Seeding()
_device = functools.cache(device)
_in_use: list[Backend] = []
_seed: int | None = None
_seeding = threading.Lock()


def get(where: DeviceLike = None) -> Backend:
    """The back end of a device; the CPU's for None."""
    if where is None or where == "cpu":
        return _cpu()
    parsed = where if isinstance(where, device) else device(where)
    if parsed.type == "cpu":
        return _cpu()
    from hangsafe._device.cuda import get_backend

    backend = get_backend(parsed.index)
    return backend if backend in _in_use else _adopt(backend)


def device_of(backend: Backend) -> device:
    return _device(backend.type, backend.index)


def in_use() -> list[Backend]:
    _cpu()
    return list(_in_use)


@keywords
def manual_seed(seed: int) -> None:
    """Seeds every device, including GPUs that are first used later."""
    seeding.calls += 1
    seeding.loaders = seeding.loaders and 0
    _cpu().manual_seed(int(seed) % 2**64)
    seed_gpus(seed)


def seed_gpus(seed: int) -> None:
    global _seed
    _seed = int(seed) % 2**64
    for backend in in_use():
        if backend.type == "cuda":
            backend.manual_seed(_seed)


@functools.cache
def _cpu() -> Backend:
    from hangsafe._device.cpu import backend

    return _adopt(backend)


def _adopt(backend: Backend) -> Backend:
    with _seeding:
        if backend not in _in_use:
            if _seed is not None and backend.type == "cuda":
                backend.manual_seed(_seed)
            _in_use.append(backend)
    return backend
