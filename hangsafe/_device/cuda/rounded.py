"""16-bit copies of float32 master weights.

Rounding each weight at each use would add a launch per layer. So the copy stays with the weight's storage, and the
optimizer's kernel writes it along with the weight. Any other write shows in the storage's version.
"""

from __future__ import annotations

from typing import NamedTuple

from hangsafe._device.cuda import elementwise
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import channels_last, same_layout


class Rounded:
    """Does not refer to the weight's storage, which would make a cycle."""

    def __init__(self, weight: CudaArray, array: CudaArray) -> None:
        self.source = weight.pointer, weight.shape, weight.strides
        self.array = array
        self.version = -1

    def is_of(self, weight: CudaArray) -> bool:
        return self.source == (weight.pointer, weight.shape, weight.strides)


class Master(NamedTuple):
    weight: CudaArray
    copy: Rounded

    def is_fresh(self) -> bool:
        storage = self.weight.storage
        return self.copy.version == storage.version and not storage.exported

    def declare_fresh(self) -> None:
        self.copy.version = self.weight.storage.version

    def freshen(self, queue: Queue) -> None:
        if self.is_fresh():
            return
        self.weight.storage.before_read()  # this may wait for a pushed op, so not under the lock
        # Threads that share a model all get here at once, and a reader must find just one writer to follow.
        with queue.backend.rounding:
            if not self.is_fresh():
                elementwise.copy(queue, self.weight, self.copy.array)
                self.declare_fresh()


def as_filter(queue: Queue, weight: CudaArray, dtype: DType) -> CudaArray:
    """The weight as cuDNN takes it: channels-last, and of the image's type."""
    strides = channels_last(weight.shape)
    if weight.dtype is dtype or not same_layout(weight.shape, weight.strides, strides):
        return elementwise.arranged(queue, weight, strides, dtype)
    storage = weight.storage
    storage.before_read()
    copy = storage.rounded
    if copy is None or copy.array.dtype is not dtype or not copy.is_of(weight):
        # The copy lives as long as the weight, so it comes from the same place.
        home = queue if storage.stream is queue else queue.outside
        copy = storage.rounded = Rounded(weight, home.empty(weight.shape, dtype, strides))
    master = Master(weight, copy)
    queue.uses_copy(master)
    master.freshen(queue)
    return copy.array
