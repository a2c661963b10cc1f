"""Launching the project's own kernels, with arguments checked against their source."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from hangsafe import _native
from hangsafe._device.cuda import compiler
from hangsafe._device.dtypes import DType

if TYPE_CHECKING:
    from hangsafe._device.cuda.driver import Gpu

THREADS = 256
_SCALARS = {"int": "i", "int64": "q", "uint64": "Q", "double": "d"}


def blocks_for(count: int, per_block: int = THREADS) -> int:
    return -(-count // per_block)


def _spell(argument: object) -> str:
    if isinstance(argument, DType):
        return argument.name
    return str(argument).lower() if isinstance(argument, bool) else str(argument)


@cache
def _parameter_codes(file: str, name: str) -> bytes:
    """For `_native.launch_kernel`. Every struct parameter is declared with 8-byte alignment."""
    match = re.search(rf"\b{name}\(Mark mark([^)]*)\)", compiler.source(file))
    assert match, f"{file} has no kernel {name}"
    kinds = [" ".join(parameter.split()[:-1]) for parameter in match[1].split(",")[1:]]
    codes = [("r" if kind.startswith("const") else "w") if "*" in kind else _SCALARS.get(kind, "s") for kind in kinds]
    return "".join(codes).encode()


class _Function(NamedTuple):
    """As `_native.launch_kernel` reads it."""

    entry_point: int  # cuLaunchKernelEx
    handle: int
    threads: int
    shared_bytes: int
    parameter_codes: bytes


class _Loaded(dict["Gpu", _Function]):
    def __init__(self, file: str, instance: str, function: _Function) -> None:
        self._file, self._instance, self._function = file, instance, function

    def __missing__(self, gpu: Gpu) -> _Function:
        handle = gpu.load(self._file, self._instance, self._function.shared_bytes)
        return self.setdefault(gpu, self._function._replace(entry_point=gpu.launch_address, handle=handle))


class Kernel:
    """One instance of a kernel template, compiled at its first launch: `kernel(queue, op, grid, *arguments)`.

    `op` names the launch in a report. A pointer parameter takes an array, a raw address or None; an array counts as
    written unless the pointer is to const. A struct takes its bytes.
    """

    def __init__(self, file: str, name: str, template: Sequence[object], threads: int, shared_bytes: int) -> None:
        instance = f"{name}<{', '.join(map(_spell, template))}>"
        self.loaded = _Loaded(file, instance, _Function(0, 0, threads, shared_bytes, _parameter_codes(file, name)))

    __call__ = _native.launch_kernel

    def resident_blocks(self, gpu: Gpu) -> int:
        """How many of its blocks a multiprocessor holds at once."""
        return gpu.resident_blocks(self.loaded[gpu].handle, self.loaded[gpu].threads)


@cache
def kernel(file: str, name: str, *template: object, threads: int = THREADS, shared_bytes: int = 0) -> Kernel:
    return Kernel(file, name, template, threads, shared_bytes)
