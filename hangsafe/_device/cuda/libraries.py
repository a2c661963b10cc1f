"""Finding NVIDIA's libraries, and saying what to install when one is missing."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import sys
import threading
from functools import cache
from typing import Any


class NoGpuError(RuntimeError):
    """There is no GPU to use, or its software is missing."""


@cache
def driver() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoGpuError(
            "no GPU is available: the NVIDIA driver (libcuda.so.1) was not found. Install the driver and then "
            'hangsafe\'s cuda13 or cuda12 extra (pip install ".[cuda13]"), or use device="cpu"'
        ) from None
    status = library.cuInit(0)
    if status:
        raise NoGpuError(
            f"no GPU is available: the NVIDIA driver answered {describe(library, status)}. Check nvidia-smi and "
            'CUDA_VISIBLE_DEVICES, or use device="cpu"'
        )
    return library


def describe(library: ctypes.CDLL, status: int) -> str:
    name, text = ctypes.c_char_p(), ctypes.c_char_p()
    library.cuGetErrorName(status, ctypes.byref(name))
    library.cuGetErrorString(status, ctypes.byref(text))
    return f"{(name.value or b'error').decode()} ({(text.value or b'%d' % status).decode()})"


def driver_version() -> int:
    """The newest CUDA that the driver runs, as 1000 * major + 10 * minor."""
    version = ctypes.c_int()
    driver().cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _missing(what: str, error: Exception) -> NoGpuError:
    extra = "cuda13" if driver_version() >= 13000 else "cuda12"
    reason = str(error).strip().partition("\n")[0]
    return NoGpuError(f'using the GPU needs {what} ({reason}). Install the {extra} extra: pip install ".[{extra}]"')


def module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise _missing(f"the Python package {name}", error) from error


@cache
def load(name: str) -> ctypes.CDLL:
    """A library from NVIDIA's wheels, conda or the system, with those that it needs: no LD_LIBRARY_PATH."""
    try:
        path = module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path
    except NoGpuError:
        raise
    except RuntimeError as error:
        raise _missing(f"the library {name}", error) from error
    return ctypes.CDLL(path)


@cache
def cudnn() -> Any:
    # The frontend opens both by their bare names, which works once they are loaded. Left to itself, it takes any
    # libcudart.so.12 of the system's before the CUDA 13 runtime that cuDNN was built for.
    version = ctypes.c_int()
    load("cudart").cudaRuntimeGetVersion(ctypes.byref(version))
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", f"libcudart.so.{version.value // 1000}")
    load("cudnn")
    return import_frontend()


class _TorchOnDemand:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("torch"), name)


class _WithoutTorch:
    """A finder that hides PyTorch from the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name=name)


def import_frontend() -> Any:
    """cuDNN's frontend spends seconds importing PyTorch, if it is there, for a wrapper that hangsafe does not use."""
    if "torch" in sys.modules or "cudnn" in sys.modules or importlib.util.find_spec("torch") is None:
        return module("cudnn")
    finder = _WithoutTorch()
    sys.meta_path.insert(0, finder)
    try:
        frontend = module("cudnn")
    finally:
        sys.meta_path.remove(finder)
    if wrapper := vars(frontend).get("wrapper"):  # the program may use it; later frontends import it on demand
        wrapper.torch = _TorchOnDemand()
    return frontend
