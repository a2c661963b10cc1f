"""Arrays in GPU memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from hangsafe._device.array import Array, Storage
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from hangsafe._device.cuda.rounded import Rounded
    from hangsafe._device.cuda.stream import Queue, Stream


class Moments(NamedTuple):
    """Partial sums per channel that a convolution left of its result, for a batch norm to start from."""

    sums: CudaArray
    shape: Shape
    strides: Shape
    version: int

    def describe(self, x: CudaArray) -> bool:
        return not x.storage.exported and self[1:] == (x.shape, x.strides, x.storage.version)


class FilterShares(NamedTuple):
    """Parts of a 1 x 1 filter's gradient, left by the kernel that made the gradient of its convolution."""

    shares: CudaArray
    image: CudaArray
    versions: tuple[int, int]  # of that gradient and of the image

    def describe(self, grad: CudaArray, x: CudaArray) -> bool:
        """Both are channels-last."""
        is_image = (x.storage, x.pointer, x.shape) == (self.image.storage, self.image.pointer, self.image.shape)
        is_whole = grad.shape == (x.shape[0], self.shares.shape[1], *x.shape[2:])
        is_unchanged = self.versions == (grad.storage.version, x.storage.version) and not grad.storage.exported
        return is_image and is_whole and is_unchanged


class CudaStorage(Storage):
    moments: Moments | None = None
    filter_shares: FilterShares | None = None
    readers: frozenset[Stream] = frozenset()  # the other streams that have read it since it was written
    rounded: Rounded | None = None
    exported = False  # another library may write it without our knowing
    mirrored: object = None  # the host values last written here, and the version that they made

    def __init__(self, memory: Any, stream: Queue) -> None:
        self.memory = memory  # keeps the block out of its pool
        self.stream = stream  # the last to write it
        self.version = 0


class CudaArray(Array):
    __slots__ = ("pointer", "strides")

    storage: CudaStorage
    strides: Shape

    def __init__(
        self, backend: Any, storage: CudaStorage, pointer: int, shape: Shape, strides: Shape, dtype: DType
    ) -> None:
        self.backend = backend
        self.storage = storage
        self.pointer = pointer
        self.shape = shape
        self.strides = strides
        self.dtype = dtype

    @property
    def offset(self) -> int:
        return self.pointer // self.dtype.itemsize

    def view(self, shape: Shape, strides: Shape, offset: int = 0) -> CudaArray:
        pointer = self.pointer + offset * self.dtype.itemsize
        return CudaArray(self.backend, self.storage, pointer, shape, strides, self.dtype)
