"""Small values from the host that must reach the device in stream order: options, seeds."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.kernel import kernel
from hangsafe._device.cuda.stream import WORD, Queue

_WORDS = 64


def _set_words(queue: Queue, target: CudaArray, data: bytes) -> None:
    storage = target.storage
    if storage.mirrored == (data, target.pointer, storage.version):
        return
    set_words = kernel("control.cu", "set_words", _WORDS, threads=_WORDS)
    for start in range(0, len(data), _WORDS * WORD):
        piece = data[start : start + _WORDS * WORD]
        address = queue.write(target) + start
        set_words(queue, "set options", (1, 1), address, len(piece) // WORD, piece.ljust(_WORDS * WORD, b"\0"))
    storage.mirrored = data, target.pointer, storage.version


def set_floats(queue: Queue, target: CudaArray, values: Sequence[float]) -> None:
    _set_words(queue, target, struct.pack(f"{len(values)}d", *values))


def set_integers(queue: Queue, target: CudaArray, values: Sequence[int]) -> None:
    _set_words(queue, target, struct.pack(f"{len(values)}Q", *values))


def delay(queue: Queue) -> None:
    """Keeps the stream busy for a moment, so that the next launches run back to back."""
    kernel("control.cu", "delay", 150, threads=32)(queue, "tuning", (1, 1))
