"""Launching the project's own kernels, with arguments checked against their source."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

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


class _Loaded(dict["Gpu", tuple[int, int, int, int, bytes]]):
    """For each GPU: cuLaunchKernelEx, the function, its threads, its bytes of shared memory, and its parameters."""

    def __init__(self, file: str, instance: str, launch: tuple[int, int, bytes]) -> None:
        self._file, self._instance, self._launch = file, instance, launch

    def __missing__(self, gpu: Gpu) -> tuple[int, int, int, int, bytes]:
        function = gpu.load(self._file, self._instance, self._launch[1])
        return self.setdefault(gpu, (gpu.launch_address, function, *self._launch))


class Kernel:
    """One instance of a kernel template, compiled at its first launch: `kernel(queue, op, grid, *arguments)`.

    `op` names the launch in a report. A pointer parameter takes an array, a raw address or None; an array counts as
    written unless the pointer is to const. A struct takes its bytes.
    """

    def __init__(self, file: str, name: str, template: Sequence[object], threads: int, shared_bytes: int) -> None:
        instance = f"{name}<{', '.join(map(_spell, template))}>"
        self.loaded = _Loaded(file, instance, (threads, shared_bytes, _parameter_codes(file, name)))

    __call__ = _native.launch_kernel

    def resident_blocks(self, gpu: Gpu) -> int:
        """How many of its blocks a multiprocessor holds at once."""
        return gpu.resident_blocks(*self.loaded[gpu][1:3])


@cache
def kernel(file: str, name: str, *template: object, threads: int = THREADS, shared_bytes: int = 0) -> Kernel:
    return Kernel(file, name, template, threads, shared_bytes)
