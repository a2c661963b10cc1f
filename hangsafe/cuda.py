"""`hs.cuda`: whether there is a GPU, waiting for it, and its memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from hangsafe._base import missing
from hangsafe._base.checks import keywords
from hangsafe._device import backends
from hangsafe._device import cuda as gpus
from hangsafe._device.cuda import driver, libraries
from hangsafe._device.cuda.driver import CudaError
from hangsafe._device.cuda.memory import OutOfMemoryError
from hangsafe._tensor.tensor import Tensor

if TYPE_CHECKING:
    from hangsafe._device.cuda.backend import CudaBackend
    from hangsafe._device.interface import Backend

__all__ = [
    "CudaError",
    "OutOfMemoryError",
    "callback",
    "current_device",
    "set_device",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "mem_get_info",
    "is_available",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "op",
    "reset_peak_memory_stats",
    "synchronize",
]


def device_count() -> int:
    """The GPUs that hangsafe can use: none if the driver or the CUDA extra is missing."""
    try:
        count = driver.device_count()
        libraries.module("cupy")
    except libraries.NoGpuError:
        return 0
    return count


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    """The GPU that "cuda" stands for."""
    return gpus.default_index


def set_device(device: Any) -> None:
    """Makes "cuda" stand for this GPU, on all threads."""
    gpus.default_index = _backend(device).index or 0


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return is_available()


def manual_seed(seed: int) -> None:
    """Seeds every GPU, including those that are first used later."""
    backends.seed_gpus(seed)


manual_seed_all = manual_seed


def _backend(device: Any) -> CudaBackend:
    backend = backends.get("cuda" if device is None else device)
    if backend.type != "cuda":
        raise ValueError(f"got the device {backend}, expected a GPU")
    return cast("CudaBackend", backend)


def get_device_name(device: Any = None) -> str:
    return _backend(device).gpu.name


def get_device_capability(device: Any = None) -> tuple[int, int]:
    return divmod(_backend(device).gpu.architecture, 10)


class _Properties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int


def get_device_properties(device: Any = None) -> _Properties:
    gpu = _backend(device).gpu
    return _Properties(gpu.name, *get_device_capability(device), mem_get_info(device)[1], gpu.multiprocessors)


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The card's free and total bytes."""
    gpu = _backend(device).gpu
    gpu.activate()
    return gpu.memory_info()


def synchronize(device: Any = None) -> None:
    """Waits for all the work that any thread has launched on the device."""
    _backend(device).synchronize()


@keywords
def op(
    name: str, reads: Sequence[Tensor] = (), writes: Sequence[Tensor] = (), device: Any = None
) -> AbstractContextManager[list[Any]]:
    """Records the CuPy work inside a `with` block as one op, which gets `reads` and then `writes` as CuPy arrays."""
    from hangsafe._device.cuda import user_ops

    name, reads, writes = _checked_name("op", name), _listed("op", "reads", reads), _listed("op", "writes", writes)
    backend, arrays = _arrays_for("op", [*reads, *writes], device)
    return user_ops.op(backend, name, arrays[: len(reads)], arrays[len(reads) :])


@keywords
def callback(
    fn: Callable[[], object], reads: Sequence[Tensor] = (), name: str | None = None, device: Any = None
) -> None:
    """Runs `fn()` on the host once `reads` are computed and this thread's stream has got here. The stream waits."""
    from hangsafe._device.cuda import user_ops

    if not callable(fn):
        raise TypeError(f"hs.cuda.callback: fn must be callable, not {type(fn).__name__}")
    name = _checked_name("callback", getattr(fn, "__name__", type(fn).__name__) if name is None else name)
    backend, arrays = _arrays_for("callback", _listed("callback", "reads", reads), device)
    user_ops.callback(backend, name, fn, arrays)


def _checked_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"hs.cuda.{what}: name must be a str, not {type(name).__name__}")
    return name or what  # an empty name would mark the op as finished


def _listed(what: str, role: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A tensor can be iterated too, which would give its rows."""
    if isinstance(tensors, Tensor):
        raise TypeError(f"hs.cuda.{what}: {role} must be a list of tensors, not one tensor")
    return list(tensors)


def _arrays_for(what: str, tensors: Sequence[Tensor], device: Any) -> tuple[CudaBackend, list[Any]]:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"hs.cuda.{what}: got {type(tensor).__name__}, expected a tensor")
    backend = _backend(tensors[0].device if tensors and device is None else device)
    for tensor in tensors:
        if tensor.device != backends.device_of(cast("Backend", backend)):
            raise ValueError(f"hs.cuda.{what}: got a tensor on {tensor.device}, expected all on {backend}")
    return backend, [tensor._array for tensor in tensors]


def memory_allocated(device: Any = None) -> int:
    """Bytes in live tensors."""
    return _backend(device).memory.allocated()


def memory_reserved(device: Any = None) -> int:
    """Bytes taken from the driver: tensors, cached blocks and captured steps."""
    return _backend(device).memory.reserved()


def max_memory_reserved(device: Any = None) -> int:
    return _backend(device).memory.peak


def reset_peak_memory_stats(device: Any = None) -> None:
    memory = _backend(device).memory
    memory.peak = memory.reserved()


def empty_cache() -> None:
    """Gives cached blocks back to the driver. This waits for every running kernel."""
    for backend in backends.in_use():
        if backend.type == "cuda":
            gpu = cast("CudaBackend", backend)
            gpu.synchronize()
            gpu.memory.release()


if not TYPE_CHECKING:  # so that a type checker still reports unknown names
    __getattr__ = missing.getattr_for(__name__)
    __path__ = []  # for `import hangsafe.cuda.amp`
