"""The versions of the NVIDIA libraries that a job would load, asked in a process of their own."""

from __future__ import annotations

import contextlib
import ctypes
import ctypes.util
import json
import subprocess
import sys

DEADLINE_S = 30.0


def loaded_versions() -> dict[str, str]:
    try:
        command = [sys.executable, "-m", __name__]
        return json.loads(subprocess.run(command, capture_output=True, cwd="/", timeout=DEADLINE_S).stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return {}


def _load(name: str) -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib
    except ImportError:
        return ctypes.CDLL(ctypes.util.find_library(name) or f"lib{name}.so")
    return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)


def _versions() -> dict[str, str]:
    versions = {}
    first, second = ctypes.c_int(), ctypes.c_int()
    absent = contextlib.suppress(OSError, RuntimeError, AttributeError)
    with absent:
        if _load("cudart").cudaRuntimeGetVersion(ctypes.byref(first)) == 0:
            versions["CUDA"] = f"{first.value // 1000}.{first.value % 1000 // 10}"
    with absent:
        if _load("nvrtc").nvrtcVersion(ctypes.byref(first), ctypes.byref(second)) == 0:
            versions["NVRTC"] = f"{first.value}.{second.value}"
    with absent:
        versions["cuDNN"] = _dotted(_load("cudnn").cudnnGetVersion())
    with absent:
        if _load("nccl").ncclGetVersion(ctypes.byref(first)) == 0:
            versions["NCCL"] = _dotted(first.value)
    return versions


def _dotted(number: int) -> str:
    """Older releases of both cuDNN and NCCL count a major version as 1000."""
    major, rest = divmod(number, 10_000 if number >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


if __name__ == "__main__":
    print(json.dumps(_versions()))
