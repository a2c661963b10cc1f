"""The calls into CUDA. Streams, markers and capture are built on these elsewhere, so tests can run them with no GPU.

Memory and streams are CuPy's. Launches, events and graphs go straight to the driver: the GIL is given up around
each call, any of which can block behind a stuck kernel, and a launch costs a third of CuPy's.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from hangsafe import _native
from hangsafe._device.cuda import compiler, libraries

_NOT_READY, _ALREADY_REGISTERED = 600, 712
_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76  # CUdevice_attribute
_MOST_SHARED_BYTES, _CAN_WRITE_64_BITS = 97, 122  # others
_MAX_DYNAMIC_SHARED = 8  # CUfunction_attribute
_PORTABLE_AND_MAPPED = 3  # CU_MEMHOSTREGISTER_*
_RELAXED = 2  # CUstreamCaptureMode: other threads, and our allocator, may go on calling CUDA
_USE_NODE_PRIORITY = 8  # CUgraphInstantiate_flags
_NO_TIMING = 2  # CUevent_flags


class CudaError(RuntimeError):
    """A call into CUDA failed."""


def _fail(name: str, status: int) -> None:
    raise CudaError(f"{name} failed with {libraries.describe(libraries.driver(), status)}")


def call(name: str, *arguments: Any) -> None:
    status = getattr(libraries.driver(), name)(*arguments)
    if status:
        _fail(name, status)


def device_count() -> int:
    count = c_int()
    call("cuDeviceGetCount", byref(count))
    return count.value


class _Owned:
    """A driver object that is destroyed with this one."""

    def __init__(self, destroy: str) -> None:
        self.handle = c_void_p()
        self._destroy = getattr(libraries.driver(), destroy)

    def __del__(self) -> None:
        if self.handle:
            self._destroy(self.handle)


class _Block:
    """Memory from the driver. Freeing it waits for every running kernel, wherever its last user happens to die."""

    def __init__(self, memory: Any) -> None:
        self._memory = memory
        self._wait = _native.driver_wait

    def __del__(self) -> None:
        with self._wait("cudaFree"):
            del self._memory


class Gpu:
    """One device. Streams are named by their integer handles."""

    def __init__(self, index: int) -> None:
        count = device_count()
        if not 0 <= index < count:
            raise libraries.NoGpuError(f"there is no cuda:{index}: {count} GPUs are visible (CUDA_VISIBLE_DEVICES)")
        self.cupy = libraries.module("cupy")
        self.index = index
        self.is_only_gpu = count == 1
        self.activate()
        self._context = c_void_p()
        call("cuCtxGetCurrent", byref(self._context))
        self._writes_64_bits = self._attribute(_CAN_WRITE_64_BITS)
        self.multiprocessors = self._attribute(_MULTIPROCESSORS)
        self.shared_bytes = self._attribute(_MOST_SHARED_BYTES)  # for one block
        self.architecture = 10 * self._attribute(_CAPABILITY_MAJOR) + self._attribute(_CAPABILITY_MINOR)
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), index)
        self.name = name.value.decode()
        if self.architecture < 75:
            raise libraries.NoGpuError(f"{self.name} is sm_{self.architecture}, expected sm_75 (Turing) or newer")
        version = c_int()
        call("cuDriverGetVersion", byref(version))
        # In a graph, a kernel starts before the writes of the one before it are visible, and waits for those in
        # `begin`. That needs Hopper and CUDA 12.3.
        self.launches_early = self.architecture >= 90 and version.value >= 12030
        self.launch_address = ctypes.cast(libraries.driver().cuLaunchKernelEx, c_void_p).value or 0
        self.out_of_memory: type[Exception] = self.cupy.cuda.memory.OutOfMemoryError
        self._pinned = self.cupy.cuda.PinnedMemoryPool()

    def _attribute(self, which: int) -> int:
        value = c_int()
        call("cuDeviceGetAttribute", byref(value), which, self.index)
        return value.value

    def activate(self) -> None:
        """Makes this device's context the calling thread's."""
        self.cupy.cuda.runtime.setDevice(self.index)
        context = c_void_p()
        call("cuCtxGetCurrent", byref(context))
        if not context:
            call("cuDevicePrimaryCtxRetain", byref(context), self.index)
            call("cuCtxSetCurrent", context)

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """The same for a moment. CuPy's pools answer for whichever device is current."""
        call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def new_stream(self, urgent: bool = False) -> Any:
        """An object with the handle as `ptr`."""
        stream = self.cupy.cuda.Stream(non_blocking=True, priority=-1 if urgent else 0)
        _native.leave_stream(stream.ptr)
        return stream

    def new_pool(self, on_growth: Callable[[Any], None]) -> Any:
        """A CuPy memory pool that passes each block that it gets from the driver to `on_growth`."""
        cuda = self.cupy.cuda

        def allocate(size: int) -> Any:
            with _native.driver_wait("cudaMalloc"):
                memory = cuda.Memory(size)
            block = cuda.MemoryPointer(cuda.UnownedMemory(memory.ptr, size, _Block(memory), self.index), 0)
            on_growth(block)
            return block

        return cuda.MemoryPool(allocate)

    def pinned(self, size: int) -> Any:
        """Page-locked host memory at `ptr`, for as long as the result lives."""
        return self._pinned.malloc(size)

    def memory_info(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = c_size_t(), c_size_t()
        call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def map_host(self, address: int, size: int) -> int | None:
        """Where the GPU can write this host memory, or None if it cannot, as for a file on disk."""
        status = libraries.driver().cuMemHostRegister_v2(c_void_p(address), c_size_t(size), _PORTABLE_AND_MAPPED)
        if status not in (0, _ALREADY_REGISTERED):
            return None
        mapped = c_uint64()
        call("cuMemHostGetDevicePointer_v2", byref(mapped), c_void_p(address), 0)
        return mapped.value

    def load(self, file: str, instance: str, shared_bytes: int) -> int:
        with _native.work(f"compiling {instance.partition('<')[0]}"):
            name, cubin = compiler.cached(file, instance, self.architecture)
        module, function = c_void_p(), c_void_p()
        with _native.driver_wait("module load"):
            call("cuModuleLoadData", byref(module), cubin)
            call("cuModuleGetFunction", byref(function), module, name)
        if shared_bytes:  # more than 48 KB has to be asked for
            call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared_bytes)
        return function.value or 0

    def resident_blocks(self, function: int, threads: int) -> int:
        count = c_int()
        call("cuOccupancyMaxActiveBlocksPerMultiprocessor", byref(count), c_void_p(function), threads, c_size_t(0))
        return count.value

    def fail_to_launch(self, status: int) -> None:
        _fail("cuLaunchKernelEx", status)

    def write_word(self, stream: int, address: int, value: int) -> None:
        if self._writes_64_bits:
            call("cuStreamWriteValue64_v2", c_void_p(stream), c_uint64(address), c_uint64(value), 0)
            return
        # The low half is the sequence, which waits go by, so it comes last.
        for offset, half in (4, value >> 32), (0, value & 0xFFFFFFFF):
            call("cuStreamWriteValue32_v2", c_void_p(stream), c_uint64(address + offset), c_uint(half), 0)

    def copy(self, stream: int, target: int, source: int, size: int) -> None:
        call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), c_void_p(stream))

    def record(self, stream: int, timed: bool = False) -> Any:
        event = _Owned("cuEventDestroy_v2")
        call("cuEventCreate", byref(event.handle), c_uint(0 if timed else _NO_TIMING))
        call("cuEventRecord", event.handle, c_void_p(stream))
        return event

    def record_foreign(self, stream: int) -> Any:
        """On another library's stream, from any thread. None while that is being captured, or cannot take one."""
        status = c_int()
        with contextlib.suppress(CudaError), self.as_current():
            call("cuStreamIsCapturing", c_void_p(stream), byref(status))
            return None if status.value else self.record(stream)
        return None

    def has_passed(self, event: Any) -> bool:
        mode = c_int(_RELAXED)  # or asking would break another library's capture
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        status = libraries.driver().cuEventQuery(event.handle)
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        return bool(status != _NOT_READY)

    def wait_for(self, stream: int, event: Any) -> None:
        call("cuStreamWaitEvent", c_void_p(stream), event.handle, 0)

    def milliseconds_between(self, start: Any, end: Any) -> float:
        """For events that the stream has passed."""
        elapsed = ctypes.c_float()
        call("cuEventSynchronize", end.handle)
        call("cuEventElapsedTime", byref(elapsed), start.handle, end.handle)
        return elapsed.value

    def check(self, stream: int) -> None:
        """Raises if a kernel has faulted. After that no marker will ever be written."""
        status = libraries.driver().cuStreamQuery(c_void_p(stream))
        if status not in (0, _NOT_READY):
            _fail("a GPU op", status)

    def begin_capture(self, stream: int) -> None:
        call("cuStreamBeginCapture_v2", c_void_p(stream), _RELAXED)

    def end_capture(self, stream: int) -> Any:
        graph, executable = _Owned("cuGraphDestroy"), _Owned("cuGraphExecDestroy")
        call("cuStreamEndCapture", c_void_p(stream), byref(graph.handle))
        call("cuGraphInstantiateWithFlags", byref(executable.handle), graph.handle, c_uint64(_USE_NODE_PRIORITY))
        return executable

    def launch_graph(self, stream: int, executable: Any) -> None:
        call("cuGraphLaunch", executable.handle, c_void_p(stream))
