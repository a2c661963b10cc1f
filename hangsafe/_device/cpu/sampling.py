"""Random numbers and dropout. The state is a Philox key and a count of draws; each draw has a stream of its own."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from hangsafe._base import capturing
from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.cpu.array import adopt, quiet, read_working
from hangsafe._device.draws import from_generator, repeatable
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Backend
from hangsafe._device.layout import Shape

_SIGNIFICANT_BITS = {dtypes.float16: 11, dtypes.bfloat16: 8}


class _State:
    def __init__(self) -> None:
        self.key = int.from_bytes(os.urandom(8), "little")
        self.draws = 0
        self.renew_lock()

    def renew_lock(self) -> None:
        self.lock = threading.Lock()


_state = _State()
os.register_at_fork(after_in_child=_state.renew_lock)  # its holder may not exist in the child


@repeatable
def _next_draw() -> tuple[int, int]:
    if (given := from_generator()) is not None:
        return given
    with _state.lock:
        _state.draws += 1
        return _state.key, _state.draws - 1


def _next_generator() -> np.random.Generator:
    capturing.refuse("drawing random numbers on the CPU", "draw them on the GPU, or outside the step")
    key, draw = _next_draw()
    return np.random.Generator(np.random.Philox(key=key, counter=draw << 128))


def manual_seed(backend: Backend, seed: int) -> None:
    set_random_state(backend, [seed, 0])


def get_random_state(backend: Backend) -> list[int]:
    with _state.lock:
        return [(_state.key + 2**63) % 2**64 - 2**63, _state.draws]


def set_random_state(backend: Backend, state: Sequence[int]) -> None:
    if len(state) != 2 or state[1] < 0:
        raise ValueError(f"got {len(state)} numbers that are no CPU random state, expected a seed and a count of draws")
    key, draws = int(state[0]) % 2**64, int(state[1])
    with _state.lock:
        _state.key, _state.draws = key, draws


@quiet
def random(backend: Backend, kind: Literal["uniform", "normal"], shape: Shape, dtype: DType) -> Array:
    generator = _next_generator()
    values = np.empty(shape, dtypes.working(dtype).host)
    if kind == "normal":
        generator.standard_normal(dtype=values.dtype, out=values)
    else:
        generator.random(dtype=values.dtype, out=values)
        if dtype in _SIGNIFICANT_BITS:  # rounding to nearest could give 1
            steps = 2.0 ** _SIGNIFICANT_BITS[dtype]
            values = np.floor(values * steps) / steps
    return adopt(backend, values, dtype)


def dropout(backend: Backend, x: Array, p: float) -> tuple[Array, Any]:
    keep = _next_generator().random(x.shape, np.float32) >= p
    return dropout_backward(backend, x, p, keep), keep


@quiet
def dropout_backward(backend: Backend, grad: Array, p: float, saved: Any) -> Array:
    values = read_working(grad)
    result = np.multiply(values, saved, out=np.empty_like(values))
    result *= 1 / (1 - p)
    return adopt(backend, result, grad.dtype)
