"""16-bit copies of float32 master weights.

Rounding each weight at each use would add a launch per layer. So the copy stays with the weight's storage, and the
optimizer's kernel writes it along with the weight. Any other write shows in the storage's version.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hangsafe._device.cuda import elementwise
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape, channels_last, is_dense, same_layout


class Rounded:
    """Does not refer to the weight's storage, which would make a cycle."""

    def __init__(self, weight: CudaArray, array: CudaArray) -> None:
        self.source = weight.pointer, weight.shape, weight.strides
        self.array = array
        self.version = -1

    def is_of(self, weight: CudaArray) -> bool:
        """Its axes may be in any order, since the copy follows its memory."""
        return self.source == (weight.pointer, weight.shape, weight.strides) or (
            self.source[0] == weight.pointer
            and math.prod(self.source[1]) == math.prod(weight.shape)
            and is_dense(weight.shape, weight.strides)
        )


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
                elementwise.copy(queue, self.weight, self.copy.array.view(self.weight.shape, self.weight.strides))
                self.declare_fresh()


def as_filter(queue: Queue, weight: CudaArray, dtype: DType) -> CudaArray:
    """The weight as cuDNN takes it: channels-last, and of the image's type."""
    strides = channels_last(weight.shape)
    if weight.dtype is dtype or not (weight.strides == strides or same_layout(weight.shape, weight.strides, strides)):
        return elementwise.arranged(queue, weight, strides, dtype)
    return _copy_of(queue, weight, dtype, strides)


def as_factor(queue: Queue, weight: CudaArray, dtype: DType) -> CudaArray | None:
    """For a step's matrix product. None if the step had better round it, because nothing keeps a copy up to date."""
    copy = weight.storage.rounded
    if not is_dense(weight.shape, weight.strides):
        return None
    if queue is queue.outside or (copy is not None and copy.is_of(weight) and Master(weight, copy).is_fresh()):
        return _copy_of(queue, weight, dtype, weight.strides)
    weight.storage.rounded = None
    return None


def _copy_of(queue: Queue, weight: CudaArray, dtype: DType, strides: Shape) -> CudaArray:
    storage = weight.storage
    storage.before_read()
    copy = storage.rounded
    if copy is None or copy.array.dtype is not dtype or not copy.is_of(weight):
        # The copy lives as long as the weight, so it comes from the same place.
        home = queue if storage.stream is queue else queue.outside
        with queue.outside.pool.lasting():
            copy = storage.rounded = Rounded(weight, home.empty(weight.shape, dtype, strides))
    master = Master(weight, copy)
    queue.uses_copy(master)
    master.freshen(queue)
    array = copy.array
    return array if array.shape == weight.shape and array.strides == strides else array.view(weight.shape, strides)
