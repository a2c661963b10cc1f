"""Stands in for `driver.Gpu`, and for the calls into cuDNN and cuBLAS."""

import collections
import contextlib
import ctypes
import functools
import itertools
import struct
import threading
from types import SimpleNamespace

import numpy as np
import torch

from hangsafe._device.cuda import cublas, cublas_lt, cudnn_plans, driver, leaving, libraries
from hangsafe._device.cuda.stream import Stream
from hangsafe._device.layout import channels_last
from tests.cuda.simulator import attention, kernels

CAPACITY = 2 << 30
LAUNCH_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.POINTER(ctypes.c_void_p))


class Current(threading.local):
    index = 0


current = Current()


class Block:
    def __init__(self, pool, buffer):
        self.pool, self.buffer = pool, buffer
        self.ptr = -(-buffer.ctypes.data // 512) * 512 if buffer.size > 512 else 0
        pool.used += buffer.size

    def __del__(self):
        self.pool.used -= self.buffer.size
        self.pool.free[self.buffer.size].append(self.buffer)


class Pool:
    """Reuses the block that was freed last, which is the most likely to be still in use.

    Like CuPy's, it answers for the current device, and has nothing on any but its own.
    """

    def __init__(self, on_growth=lambda block: None, index=None):
        self.index = index
        self.free = collections.defaultdict(list)
        self.used = self.total = 0
        self.on_growth = on_growth

    @property
    def is_current(self):
        return self.index in (None, current.index)

    def malloc(self, size):
        assert self.is_current, "memory was taken from another device"
        size = -(-size // 512) * 512 + 512
        try:
            return Block(self, self.free[size].pop())
        except IndexError:
            if size > CAPACITY:
                raise MemoryError from None
        buffer = np.full(size, 0xFF, np.uint8)
        SimulatedGpu.all_memory.append(buffer)  # the real cudaFree waits for queued work
        self.total += size
        self.on_growth(buffer)
        return Block(self, buffer)

    def free_all_blocks(self):
        if self.is_current:
            self.total -= sum(size * len(buffers) for size, buffers in self.free.items())
            self.free.clear()

    def total_bytes(self):
        return self.total * self.is_current

    def used_bytes(self):
        return self.used * self.is_current

    def free_bytes(self):
        return self.total_bytes() - self.used_bytes()


class Work:
    """Runs after everything in `after`, and only when something asks for it."""

    def __init__(self, action, after):
        self.action, self.after = action, [work for work in after if work]

    def order(self, done):
        """Whatever is not `done` yet, each after what it needs. Where there is a choice, later work goes first."""
        stack = [(self, False)]
        while stack:
            work, is_ready = stack.pop()
            if is_ready:
                yield work
            elif work.action and work not in done:
                done.add(work)
                stack += [(work, True), *((earlier, False) for earlier in reversed(work.after))]

    def finish(self):
        for work in list(self.order(set())):
            work.action()
            work.action, work.after = None, []


class SimulatedGpu:
    all_memory = []  # noqa: RUF012
    name, architecture, multiprocessors, is_only_gpu, out_of_memory = "simulator", 80, 2, False, MemoryError
    shared_bytes = 163 << 10
    cupy = SimpleNamespace(cuda=SimpleNamespace(get_current_stream=lambda: None))

    def __init__(self, index):
        self.index = index
        self.lock = threading.RLock()
        self.last = {}
        self.handles = itertools.count(16)
        self.pinned = Pool().malloc
        self.functions = []
        self.launches_early = False
        self.entry_point = LAUNCH_KERNEL(self.launch_kernel)
        self.launch_address = ctypes.cast(self.entry_point, ctypes.c_void_p).value

    def enqueue(self, stream, action, *also_after):
        with self.lock:
            self.last[stream] = Work(action, [self.last.get(stream), *also_after])
            return self.last[stream]

    def drain(self, stream):
        with self.lock:
            self.record(stream).finish()

    def activate(self):
        current.index = self.index

    @contextlib.contextmanager
    def as_current(self):
        before, current.index = current.index, self.index
        try:
            yield
        finally:
            current.index = before

    def check(self, stream):
        pass

    def new_stream(self, urgent=False):
        return SimpleNamespace(ptr=next(self.handles))

    def new_pool(self, on_growth):
        return Pool(on_growth, self.index)

    def memory_info(self):
        return CAPACITY, CAPACITY

    def map_host(self, address, size):
        return address

    def load(self, file, instance, shared_bytes):
        with self.lock:
            self.functions.append(kernels.build(file, instance))
            return len(self.functions)

    def resident_blocks(self, function, threads):
        return 2

    def launch_kernel(self, config, function, parameters, extra):
        """Plays cuLaunchKernelEx."""
        columns, rows, _, threads, _, _, _, stream = struct.unpack("@7IP", ctypes.string_at(config, 40))
        packed = ctypes.string_at(extra[1], ctypes.c_size_t.from_address(extra[3]).value)
        self.enqueue(stream, lambda: self.functions[function - 1](columns, rows, threads, packed))
        return 0

    def write_word(self, stream, address, value):
        self.enqueue(stream, lambda: setattr(ctypes.c_uint64.from_address(address), "value", value))

    def copy(self, stream, target, source, size):
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def record(self, stream, timed=False):
        return self.enqueue(stream, lambda: None)

    record_foreign = record

    def has_passed(self, event):
        return event.action is None

    def wait_for(self, stream, event):
        self.enqueue(stream, lambda: None, event)

    def begin_capture(self, stream):
        assert stream not in self.last

    def end_capture(self, stream):
        with self.lock:
            actions = [work.action for work in self.record(stream).order(set())]
            side = self.last.pop(stream + 1, None)  # a stream's two capture lanes are made together
            del self.last[stream]
        assert side is None or side.action in actions, "a branch was never joined"
        return actions

    def launch_graph(self, stream, actions):
        self.enqueue(stream, lambda: [action() for action in actions])


def view(address, shape, strides, dtype):
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=getattr(torch, dtype.name)).as_strided(shape, strides)


def convolve(queue, problem, addresses):
    shapes = problem.image, problem.filter, problem.output
    arrays = [view(at, shape, channels_last(shape), problem.dtype) for at, shape in zip(addresses, shapes, strict=True)]

    def run():
        image, weight, output = (array.double() for array in arrays)
        if problem.result == "output":
            arrays[2].copy_(torch.conv2d(image, weight, None, *problem.conv))
        elif problem.result == "image":
            arrays[0].copy_(torch.nn.grad.conv2d_input(image.shape, weight, output, *problem.conv))
        else:
            arrays[1].copy_(torch.nn.grad.conv2d_weight(image, weight.shape, output, *problem.conv))

    with queue.library_call("conv2d"):
        queue.gpu.enqueue(queue.lane.handle, run)
    return True


def gemm(queue, a, b, out, sizes, dtype):
    batch, m, n, k = sizes

    def matrices(x, rows, columns):
        assert x.pitch >= (columns if x.transposed else rows)
        strides = (x.pitch, 1) if x.transposed else (1, x.pitch)
        return view(x.address, (batch, rows, columns), (x.step, *strides), dtype)

    left, right, result = matrices(a, m, k), matrices(b, k, n), matrices(out, m, n)
    with queue.library_call("matmul"):
        queue.gpu.enqueue(queue.lane.handle, lambda: result.copy_(left.double() @ right.double()))


def multiply(queue, problem, addresses):
    (m, n, k), pitches = problem.sizes, problem.pitches
    assert not any(address % 16 for address in addresses) and not any(pitch % 8 for pitch in pitches)
    a, b, out = (
        view(address, shape, (pitch, 1) if transposed else (1, pitch), dtype)
        for address, shape, pitch, transposed, dtype in zip(
            addresses[:3],
            ((m, k), (k, n), (m, n)),
            pitches,
            (*problem.transposed, False),
            (problem.dtype, problem.dtype, problem.result_type),
            strict=True,
        )
    )
    bias = view(addresses[3], (m, 1), (1, 1), problem.result_type) if problem.has_bias else 0
    with queue.library_call("matmul"):
        queue.gpu.enqueue(queue.lane.handle, lambda: out.copy_(a.double() @ b.double() + bias))
    return True


def install(monkeypatch):
    wait, module = Stream.wait, libraries.module

    def drain_and_wait(stream, sequence):
        stream.gpu.drain(stream.lane.handle)
        wait(stream, sequence)

    monkeypatch.setattr(Stream, "wait", drain_and_wait)
    monkeypatch.setattr(leaving, "finish", lambda streams: None)
    monkeypatch.setattr(driver, "Gpu", SimulatedGpu)
    monkeypatch.setattr(driver, "device_count", lambda: 2)
    monkeypatch.setattr(libraries, "module", lambda name: None if name == "cupy" else module(name))
    monkeypatch.setattr(cudnn_plans, "convolve", convolve)
    monkeypatch.setattr(cublas, "gemm", gemm)
    monkeypatch.setattr(cublas_lt, "multiply", multiply)
    monkeypatch.setattr("hangsafe._device.cuda.attention.build", functools.partial(attention.build, view))
