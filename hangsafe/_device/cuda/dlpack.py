"""Sharing GPU memory with other libraries, through CuPy's DLPack support.

CuPy does not know bfloat16 without another package, so that passes through it as uint16, relabelled in the capsule.
"""

from __future__ import annotations

import ctypes
import sys
from typing import TYPE_CHECKING, Any

from hangsafe._base import capturing
from hangsafe._device import dtypes
from hangsafe._device.cuda.array import CudaArray, CudaStorage

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend
    from hangsafe._device.cuda.stream import Stream

_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode
_TYPE_CODE_OFFSET = 20  # in a DLTensor
_NO_ORDERING, _LEGACY_STREAM, _PER_THREAD_STREAM = -1, 1, 2  # as __dlpack__ numbers streams
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + _TYPE_CODE_OFFSET)


def as_cupy(backend: CudaBackend, x: CudaArray, owner: object = None) -> Any:
    """A CuPy array on the same memory, with no ordering."""
    cupy, size = backend.gpu.cupy, x.dtype.itemsize
    extent = 1 + sum(max(length - 1, 0) * stride for length, stride in zip(x.shape, x.strides, strict=True))
    memory = cupy.cuda.UnownedMemory(x.pointer, extent * size if x.pointer else 0, owner or x.storage, backend.index)
    dtype = "uint16" if x.dtype is dtypes.bfloat16 else x.dtype.host
    return cupy.ndarray(x.shape, dtype, cupy.cuda.MemoryPointer(memory, 0), tuple(s * size for s in x.strides))


class _Loan:
    """Lives as long as the consumer's array. The kernels that the consumer has launched may need the memory longer."""

    def __init__(self, storage: CudaStorage, ours: Stream, theirs: int) -> None:
        # Any thread may drop the array, and the legacy stream follows each thread's own.
        self._ours, self._theirs = ours, _LEGACY_STREAM if theirs == _PER_THREAD_STREAM else theirs
        # CuPy destroys a stream with its object. PyTorch and JAX keep theirs.
        self._kept = storage, ours.gpu.cupy.cuda.get_current_stream()
        self._is_finalizing = sys.is_finalizing

    def __del__(self) -> None:
        if not self._is_finalizing():
            self._ours.hold_for(self._theirs, self._kept)


def to_dlpack(backend: CudaBackend, x: CudaArray, stream: int | None) -> Any:
    ours = backend.queue().outside
    capturing.refuse("sharing a tensor through DLPack", "launch your own kernels with hs.cuda.op")
    if x.storage.on_overwrite is not None:
        x.storage.on_overwrite()
    ours.read(x)
    x.storage.exported = True
    loan = None
    if stream != _NO_ORDERING:
        backend.gpu.wait_for(stream or _LEGACY_STREAM, ours.record())
        loan = _Loan(x.storage, ours, stream or _LEGACY_STREAM)
    capsule = as_cupy(backend, x, loan).__dlpack__(stream=_NO_ORDERING)
    if x.dtype is dtypes.bfloat16:
        _type_code(capsule).value = _BFLOAT
    return capsule


class _Offer:
    """Presents a capsule that has already been taken from its source."""

    def __init__(self, source: Any, capsule: Any) -> None:
        self.__dlpack_device__ = source.__dlpack_device__
        self.__dlpack__ = lambda **_: capsule


def from_dlpack(backend: CudaBackend, source: Any) -> CudaArray:
    stream = backend.queue().outside
    capturing.refuse("sharing a tensor through DLPack")
    capsule = source.__dlpack__(stream=stream.lane.handle)
    stream.launched += 1  # the source has put a wait into the stream, which other streams must follow
    is_bfloat = _type_code(capsule).value == _BFLOAT
    if is_bfloat:
        _type_code(capsule).value = _UNSIGNED
    array = backend.gpu.cupy.from_dlpack(_Offer(source, capsule))
    if any(stride < 0 for stride in array.strides):
        raise BufferError(f"from_dlpack got strides {array.strides}, expected none negative: copy the array first")
    storage = CudaStorage(array, stream)
    storage.exported = True
    stream.lend(storage)  # its own allocator knows nothing of our stream
    dtype = dtypes.bfloat16 if is_bfloat else dtypes.from_numpy(array.dtype)
    strides = tuple(stride // dtype.itemsize for stride in array.strides)
    return CudaArray(backend, storage, array.data.ptr, array.shape, strides, dtype)
