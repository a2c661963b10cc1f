"""One GPU: the streams that threads borrow, and the table of ops."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from hangsafe._base import capturing
from hangsafe._device.cuda import (
    attention,
    batch_norm,
    convolution,
    cublas,
    dlpack,
    elementwise,
    indexing,
    leaving,
    loss,
    optimizer,
    pooling,
    reduction,
    resampling,
    sampling,
    transfer,
)
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.driver import CudaError, Gpu
from hangsafe._device.cuda.fusion.deferring import Deferring
from hangsafe._device.cuda.memory import Memory
from hangsafe._device.cuda.stream import Queue, Stream
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape
from hangsafe._record import runtime


class _Lease:
    """Lives in a thread's local data, and gives the stream back when the thread ends."""

    def __init__(self, stream: Stream, idle: list[Stream]) -> None:
        self._stream, self._idle = stream, idle

    def __del__(self) -> None:
        self._idle.append(self._stream)


class _Thread(threading.local):
    queue: Queue | None = None
    lease: _Lease


class CudaBackend:
    type = "cuda"

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.index: int | None = gpu.index
        self.memory = Memory(self)
        self.generator = sampling.Generator()
        self.plans: dict[Any, Any] = {}
        self.streams: list[Stream] = []
        self.sharing = threading.RLock()  # for a storage's record of the streams that use it; never held in a wait
        self.rounding = threading.Lock()  # for refreshing 16-bit copies of weights
        self.around_sync: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext  # NCCL's
        self._idle: list[Stream] = []
        self._thread = _Thread()
        self._process = os.getpid()
        runtime.at_exit(self._leave)
        os.register_at_fork(after_in_child=self._forget_threads)

    def queue(self) -> Queue:
        """Where the calling thread's ops go."""
        step = capturing.thread.step
        if step is not None and step.gpu is not self:
            step.note_gpu(self)
            self.queue().outside.pool.take_swing()  # so that the next is the step's own
        queue = self._thread.queue
        if queue is None:
            return self._borrow_stream()
        if not self.gpu.is_only_gpu:
            self.gpu.activate()
        return queue

    def deferring(self) -> Deferring | None:
        """What puts ops off in order to fuse them, if this thread is in a step that fuses."""
        step = capturing.thread.step
        if step is None or not step.fuses:
            return None
        if step.deferring is None:
            step.deferring = Deferring(self.queue())
        return step.deferring

    def _borrow_stream(self) -> Stream:
        if os.getpid() != self._process:
            raise CudaError('CUDA cannot be used in a forked child of a process that used it: start it with "spawn"')
        self.gpu.activate()
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = Stream(self, f"{self} stream {len(self.streams)}")
            self.streams.append(stream)
        self._thread.lease = _Lease(stream, self._idle)
        self._thread.queue = stream
        return stream

    @contextlib.contextmanager
    def redirected(self, queue: Queue) -> Iterator[None]:
        """Sends this thread's ops to `queue`."""
        previous, self._thread.queue = self._thread.queue, queue
        try:
            yield
        finally:
            self._thread.queue = previous

    def synchronize(self) -> None:
        """Waits for every thread's stream."""
        stream = self.queue().outside
        capturing.refuse("synchronize()")
        for other in list(self.streams):
            stream.follow(other)
        stream.synchronize()

    def _leave(self) -> None:
        """Keeps the pools for good: freeing GPU memory waits for every kernel, and so could hang the exit."""
        leaving.keep_for_good(self)
        if os.getpid() == self._process:
            leaving.finish(list(self.streams))

    def _forget_threads(self) -> None:
        self._leave()
        self._thread.queue = None

    def empty(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> CudaArray:
        queue, deferring = self.queue(), self.deferring()
        return (deferring and deferring.empty(shape, dtype, strides)) or queue.empty(shape, dtype, strides)

    from_host = transfer.from_host
    to_host = transfer.to_host
    mirror = transfer.mirror
    to_dlpack = dlpack.to_dlpack
    from_dlpack = dlpack.from_dlpack

    map = elementwise.map_
    reduce = reduction.reduce
    matmul = cublas.matmul
    gather = indexing.gather
    scatter_add = indexing.scatter_add
    last_mentions = indexing.last_mentions
    count_up = indexing.count_up
    argsort = indexing.argsort
    attention = attention.attention

    manual_seed = sampling.manual_seed
    get_random_state = sampling.get_random_state
    set_random_state = sampling.set_random_state
    random = sampling.random
    dropout = sampling.dropout
    dropout_backward = sampling.dropout_backward

    conv2d = convolution.conv2d
    conv2d_input_gradient = convolution.conv2d_input_gradient
    conv2d_weight_gradient = convolution.conv2d_weight_gradient

    batch_norm_statistics = batch_norm.batch_norm_statistics
    batch_norm_apply = batch_norm.batch_norm_apply
    batch_norm_sums = batch_norm.batch_norm_sums
    batch_norm_input_gradient = batch_norm.batch_norm_input_gradient

    max_pool2d = pooling.max_pool2d
    max_pool2d_backward = pooling.max_pool2d_backward
    pooled_norm_input_gradient = pooling.pooled_norm_input_gradient
    avg_pool2d = resampling.avg_pool2d
    avg_pool2d_backward = resampling.avg_pool2d_backward
    resize = resampling.resize
    resize_backward = resampling.resize_backward

    cross_entropy = loss.cross_entropy
    cross_entropy_backward = loss.cross_entropy_backward

    optimize = optimizer.optimize
    total_norm = optimizer.total_norm
    scale_all = optimizer.scale_all

    def __repr__(self) -> str:
        return f"cuda:{self.index}"
