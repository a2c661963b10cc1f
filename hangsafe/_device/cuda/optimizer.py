"""Optimizer steps and the passes over all gradients, each as one launch for all the arrays of a type."""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from hangsafe._device import dtypes, layout
from hangsafe._device.cuda import elementwise, transfer
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.kernel import THREADS, kernel
from hangsafe._device.cuda.rounded import Master
from hangsafe._device.cuda.stream import Queue
from hangsafe._device.dtypes import DType
from hangsafe._device.layout import Shape

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend

_FILE = "optimizer.cu"
_CHUNK, _ROUNDS = THREADS * 8, 4  # as in the kernels
_ENTRY = struct.Struct("10q")


class _Table:
    """The kernels' list of `Entry`. They walk memory in order, so arrays in another layout go through a copy."""

    def __init__(self, queue: Queue, chunk: int) -> None:
        self.queue, self.chunk = queue, chunk
        self.blocks = 0
        self.entries: list[bytes] = []
        self._copies: list[tuple[CudaArray, CudaArray | None]] = []  # each with where it goes back to

    def address(self, array: CudaArray, strides: Shape, dtype: DType, written: bool) -> int:
        if array.dtype is not dtype or not (
            array.strides == strides or layout.same_layout(array.shape, array.strides, strides)
        ):
            original, array = array, elementwise.arranged(self.queue, array, strides, dtype)
            self._copies.append((array, original if written else None))
        return self.queue.write(array) if written else self.queue.read(array)

    def add(self, shape: Shape, fields: tuple[int, ...]) -> None:
        count = math.prod(shape)
        self.entries.append(_ENTRY.pack(self.blocks, count, *fields))
        self.blocks += -(-count // self.chunk) or 1

    def launch(self, op: str, name: str, template: tuple[object, ...], *arguments: Any) -> None:
        words = np.frombuffer(b"".join(self.entries), np.int64)
        table = self.queue.keep(transfer.upload(self.queue.outside, words, dtypes.int64))
        kernel(_FILE, name, *template)(self.queue, op, (self.blocks, 1), table, len(self.entries), *arguments)
        for copy, original in self._copies:
            if original is not None:
                elementwise.copy(self.queue, copy, original)


def _tables(queue: Queue, chunk: int = _CHUNK) -> dict[DType, _Table]:
    return defaultdict(lambda: _Table(queue, chunk))


def optimize(
    backend: CudaBackend,
    rule: Literal["sgd", "adam"],
    updates: Sequence[Any],
    options: CudaArray,
    skip: CudaArray | None,
) -> None:
    queue = backend.queue()
    if backend.deferring():
        with queue.outside.pool.lasting():  # new state gets its memory only now
            _ = [array.pointer for update in updates for array in update.state]
    tables, masters = _tables(queue, _ROUNDS * _CHUNK), []
    for parameter, gradient, state, step, group in updates:
        dtype, strides = parameter.dtype, layout.dense_like(parameter.shape, parameter.strides)
        table, copy, rounded = tables[dtype], parameter.storage.rounded, (0, 0)
        # A skipped step writes nothing, so only a copy that is right already can be kept right.
        if copy is not None and copy.is_of(parameter) and (master := Master(parameter, copy)).is_fresh():
            queue.uses_copy(master)
            masters.append(master)
            rounded = queue.write(copy.array), copy.array.dtype is dtypes.bfloat16
        address, working = table.address, dtypes.working(dtype)
        first = address(state[0], strides, working, True) if state else 0
        second = address(state[1], strides, working, True) if len(state) > 1 else 0
        values, slopes = address(parameter, strides, dtype, True), address(gradient, strides, dtype, False)
        table.add(parameter.shape, (values, slopes, first, second, queue.write(step), *rounded, group))
    for dtype, table in tables.items():
        template = dtype, rule.capitalize()
        table.launch("optimizer step", "optimize", template, options, skip, queue.outside.scratch)
    for master in masters:
        master.declare_fresh()


def _list_arrays(queue: Queue, arrays: Sequence[CudaArray], written: bool) -> dict[DType, _Table]:
    tables = _tables(queue)
    for array in arrays:
        table = tables[array.dtype]
        address = table.address(array, layout.dense_like(array.shape, array.strides), array.dtype, written)
        table.add(array.shape, (address, 0, 0, 0, 0, 0, 0, 0))
    return tables


def scale_all(backend: CudaBackend, arrays: Sequence[CudaArray], factor: CudaArray, overflow: CudaArray | None) -> None:
    for dtype, table in _list_arrays(backend.queue(), arrays, True).items():
        table.launch("scale gradients", "scale_all", (dtype,), factor, overflow)


def total_norm(backend: CudaBackend, arrays: Sequence[CudaArray], order: float) -> CudaArray:
    queue, largest = backend.queue(), math.isinf(order)
    tables, out = _list_arrays(queue, arrays, False), queue.empty((), dtypes.float32)
    if not tables:
        return elementwise.copy(queue, 0, out)
    partial, start = queue.empty((sum(table.blocks for table in tables.values()),), dtypes.float64), 0
    for dtype, table in tables.items():
        part = partial.view((table.blocks,), (1,), start)
        table.launch("gradient norm", "partial_norms", (dtype,), part, 0 if largest else order)
        start += table.blocks
    total = backend.reduce("max" if largest else "sum", partial, (0,), dtypes.float64).view((), ())
    return elementwise.apply(queue, "pow", (total, 1 if largest else 1 / order), dtypes.float64, out)
