"""Running a group's kernel."""

from __future__ import annotations

import struct

from hangsafe._device import dtypes
from hangsafe._device.cuda import compiler
from hangsafe._device.cuda.array import CudaArray
from hangsafe._device.cuda.elementwise import ALIGNMENT
from hangsafe._device.cuda.fusion.grouping import MOST_SUMS, AlongRow, Apply, Group
from hangsafe._device.cuda.fusion.source import Source
from hangsafe._device.cuda.fusion.values import Reduce, Value
from hangsafe._device.cuda.kernel import blocks_for, kernel
from hangsafe._device.cuda.stream import Queue

_MOST_SLABS = 65535  # CUDA's limit
_FEWEST_TURNS = 4  # for a block that leaves a share of a sum, which another kernel must read
_FINISHED_AT_ONCE = 16  # columns, by a block of finish_sums
_SUM_TYPES = (dtypes.float32, dtypes.float16, dtypes.bfloat16)
_MOST_NAMES = 4


def _name(group: Group) -> str:
    """What a report calls the kernel."""
    ops = [each.op for each in group.instructions if isinstance(each, Apply | AlongRow)] + ["sum"] * len(group.sums)
    names = list(dict.fromkeys(op for op in ops if op != "copy")) or ["copy"]
    return "+".join(names[:_MOST_NAMES]) + "+..." * (len(names) > _MOST_NAMES)


def launch(queue: Queue, group: Group, into: CudaArray | None) -> dict[Value, CudaArray]:
    """Gives the values that it has put into new arrays."""
    values = [output.value for output in (*group.outputs, *group.sums)]
    made = {value: queue.empty(value.shape, value.dtype, value.strides) for value in values[into is not None :]}
    inputs = [queue.read(array) for array in group.inputs]
    outputs = [queue.write(made.get(value) or into) for value in values]
    addresses = [*inputs, outputs[0]]
    types = [array.dtype for array in group.inputs] + [values[0].dtype]
    shifts = [address % ALIGNMENT // dtype.itemsize for address, dtype in zip(addresses, types, strict=True)]
    source = Source(group, shifts, queue.gpu.multiprocessors)
    tiling, name, kept = source.tiling, _name(group), len(group.outputs)
    fused = kernel(compiler.add_source(source.text), "fused", threads=tiling.threads)
    pointers = [address - address % ALIGNMENT for address in (*inputs, *outputs)]
    if not source.is_sliced:
        fused(queue, name, (tiling.tiles, 1 if group.sums else min(tiling.slabs, _MOST_SLABS)), *pointers, source.words)
        return made

    # No more blocks than the GPU holds at once: the rest would run on a GPU that is nearly empty.
    room = max(fused.resident_blocks(queue.gpu) * queue.gpu.multiprocessors // tiling.tiles, 1)
    slices, columns = min(room, blocks_for(tiling.slabs, _FEWEST_TURNS)), values[-1].count
    shares = queue.empty((len(group.sums), slices, columns), dtypes.float32)
    starts = [queue.write(shares) + at * slices * columns * 4 for at in range(len(group.sums))]
    fused(queue, name, (tiling.tiles, slices), *pointers[: len(inputs) + kept], *starts, source.words)
    targets = b"".join(
        struct.pack("Qif", address, _SUM_TYPES.index(total.dtype), total.scale)
        for address, total in zip(outputs[kept:], values[kept:], strict=True)
        if isinstance(total, Reduce)
    )
    grid = blocks_for(columns, _FINISHED_AT_ONCE), len(group.sums)
    finish = kernel("fused.cu", "finish_sums", MOST_SUMS, threads=512)
    finish(queue, "sum", grid, shares, slices, columns, targets.ljust(16 * MOST_SUMS, b"\0"))
    return made
