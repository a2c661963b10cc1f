"""Launching the project's own kernels, with arguments checked against their source."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from hangsafe._device.cuda import compiler
from hangsafe._device.dtypes import DType

if TYPE_CHECKING:
    from hangsafe._device.cuda.driver import Gpu, Grid
    from hangsafe._device.cuda.stream import Queue

THREADS = 256
_SCALARS = {"int": "i", "int64": "q", "uint64": "Q", "double": "d"}


def blocks_for(count: int, per_block: int = THREADS) -> int:
    return -(-count // per_block)


def _spell(argument: object) -> str:
    if isinstance(argument, DType):
        return argument.name
    return str(argument).lower() if isinstance(argument, bool) else str(argument)


@cache
def _parameter_types(file: str, name: str) -> list[str]:
    match = re.search(rf"\b{name}\(Mark mark([^)]*)\)", compiler.source(file))
    assert match, f"{file} has no kernel {name}"
    return [" ".join(parameter.split()[:-1]) for parameter in match[1].split(",")[1:]]


class Kernel:
    """One instance of a kernel template, compiled at its first launch.

    A pointer parameter takes an array, a raw address or None; an array counts as written unless the pointer is to
    const. A struct takes its bytes.
    """

    def __init__(self, file: str, name: str, template: Sequence[object], threads: int, shared_bytes: int) -> None:
        self.file = file
        self.instance = f"{name}<{', '.join(map(_spell, template))}>"
        self.threads = threads
        self.shared_bytes = shared_bytes
        self.layout = struct.Struct("")  # of the parameters, known from the first launch on
        self._types = _parameter_types(file, name)
        self._pointers = [(at, kind.startswith("const")) for at, kind in enumerate(self._types, 2) if "*" in kind]
        self._functions: dict[object, int] = {}

    def __call__(self, queue: Queue, op: str, grid: Grid, *arguments: Any) -> None:
        """`op` names this launch in a report."""
        if not grid[0]:
            return
        function = self._functions.get(queue.gpu) or self._load(queue, arguments)
        values: list[Any] = [0, 0, *arguments]  # the mark goes first
        for at, only_reads in self._pointers:
            value = values[at]
            if value is None:
                values[at] = 0
            elif type(value) is not int:
                values[at] = queue.read(value) if only_reads else queue.write(value)
        queue.launch(op, function, (*grid, self.threads, self.shared_bytes), self.layout, values)

    def _load(self, queue: Queue, arguments: Sequence[Any]) -> int:
        codes = ["@PQ"]
        for kind, argument in zip(self._types, arguments, strict=True):
            if "*" in kind:
                codes.append("P")
            else:
                # Every struct parameter is declared with 8-byte alignment.
                codes.append(_SCALARS.get(kind) or f"0q{len(argument)}s")
        self.layout = struct.Struct("".join(codes))
        function = self._functions[queue.gpu] = _function(queue.gpu, self.file, self.instance, self.shared_bytes)
        return function

    def resident_blocks(self, gpu: Gpu) -> int:
        """How many of its blocks a multiprocessor holds at once."""
        return gpu.resident_blocks(_function(gpu, self.file, self.instance, self.shared_bytes), self.threads)


@cache
def _function(gpu: Gpu, file: str, instance: str, shared_bytes: int) -> int:
    return gpu.load(file, instance, shared_bytes)


@cache
def kernel(file: str, name: str, *template: object, threads: int = THREADS, shared_bytes: int = 0) -> Kernel:
    return Kernel(file, name, template, threads, shared_bytes)
