"""Random numbers and dropout.

The generator is a seed and a count of draws, handed out on the host. No device state is shared between streams, so
threads that use dropout never wait for each other, and a replay draws what the uncaptured step would have.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from hangsafe._base import capturing
from hangsafe._device.cuda import elementwise
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.kernel import blocks_for, kernel
from hangsafe._device.cuda.stream import Draw
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape, dense_like

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_DROPOUT_LEVELS = 1 << 16


class Generator:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seed, self._draws = int.from_bytes(os.urandom(8), "little"), 0

    def reserve(self, count: int) -> tuple[int, int]:
        """The seed, and the first of `count` draws that nobody else will get."""
        with self._lock:
            self._draws += count
            return self._seed, self._draws - count

    def set(self, seed: int, draws: int) -> None:
        with self._lock:
            self._seed, self._draws = seed % 2**64, draws


def manual_seed(backend: CudaBackend, seed: int) -> None:
    set_random_state(backend, [seed, 0])


def get_random_state(backend: CudaBackend) -> list[int]:
    capturing.refuse("reading the random state")
    seed, draws = backend.generator.reserve(0)
    return [(seed + 2**63) % 2**64 - 2**63, draws]


def set_random_state(backend: CudaBackend, state: Sequence[int]) -> None:
    capturing.refuse("seeding the random generator")
    if len(state) != 2 or state[1] < 0:
        raise ValueError(f"got {len(state)} numbers that are no GPU random state, expected a seed and a count of draws")
    backend.generator.set(int(state[0]), int(state[1]))


def random(backend: CudaBackend, kind: Literal["uniform", "normal"], shape: Shape, dtype: DType) -> CudaArray:
    queue, count = backend.queue(), math.prod(shape)
    out = queue.empty(shape, dtype)
    launch = kernel("random.cu", "draw_random", dtype, kind == "normal")
    launch(queue, kind, (blocks_for(count), 1), out, *queue.next_draw(), count)
    return out


def dropout(backend: CudaBackend, x: CudaArray, p: float) -> tuple[CudaArray, tuple[Draw, Shape]]:
    saved = backend.queue().next_draw(), dense_like(x.shape, x.strides)
    return dropout_backward(backend, x, p, saved), saved


def dropout_backward(backend: CudaBackend, grad: CudaArray, p: float, saved: tuple[Draw, Shape]) -> CudaArray:
    queue, count = backend.queue(), math.prod(grad.shape)
    draw, strides = saved  # the bits go by position in memory
    grad = elementwise.arranged(queue, grad, strides)
    out = queue.empty(grad.shape, grad.dtype, strides)
    grid = blocks_for(blocks_for(count, 8)), 1
    launch = kernel("random.cu", "dropout", grad.dtype)
    launch(queue, "dropout", grid, grad, out, *draw, count, round(p * _DROPOUT_LEVELS), 1 / (1 - p))
    return out
