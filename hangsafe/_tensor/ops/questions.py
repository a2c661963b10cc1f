"""Questions about a tensor or the program's settings."""

from __future__ import annotations

import math
import os
import warnings
from typing import Any

from hangsafe._device import backends, dtypes, numerics
from hangsafe._device.dtypes import DType
from hangsafe._tensor.modes import state
from hangsafe._tensor.ops import arguments
from hangsafe._tensor.ops.creation import tensor
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


@export("hs")
def is_tensor(obj: object) -> bool:
    return isinstance(obj, Tensor)


@export
def is_complex(input: Tensor) -> bool:
    return False


@export("hs")
def is_floating_point(input: Tensor) -> bool:
    return input.dtype.is_floating_point


@export("hs")
def numel(input: Tensor) -> int:
    return math.prod(input.shape)


@export("hs")
def promote_types(type1: DType, type2: DType) -> DType:
    return dtypes.promote(*(arguments.element_type("promote_types", each, dtypes.float32) for each in (type1, type2)))


@export("Tensor")
def nelement(self: Tensor) -> int:
    return self.numel()


@export("Tensor")
def ndimension(self: Tensor) -> int:
    return self.ndim


@export("Tensor")
def get_device(self: Tensor) -> int:
    return -1 if self.device.index is None else self.device.index


@export("Tensor")
def data_ptr(self: Tensor) -> int:
    """To tell whether tensors share memory. Use DLPack to reach it."""
    x: Any = self._array
    return x.pointer if self.is_cuda else x.data.ctypes.data


@export("Tensor")
def pin_memory(self: Tensor) -> Tensor:
    """The tensor itself: every upload is pinned."""
    return self


@export("hs")
def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return getattr(state, device_type, None) is not None


@export("hs")
def get_autocast_dtype(device_type: str) -> DType:
    return getattr(state, device_type) or (dtypes.float16 if device_type == "cuda" else dtypes.bfloat16)


@export("hs")
def get_autocast_gpu_dtype() -> DType:
    return get_autocast_dtype("cuda")


@export("hs")
def is_autocast_cpu_enabled() -> bool:
    return is_autocast_enabled("cpu")


@export("hs")
def get_autocast_cpu_dtype() -> DType:
    return get_autocast_dtype("cpu")


@export("hs")
def get_default_dtype() -> DType:
    return dtypes.float32


@export("hs")
def set_default_dtype(d: DType) -> None:
    if d is not dtypes.float32:
        raise NotImplementedError(f"set_default_dtype: {d} is not supported. Pass dtype=, or call model.to({d}).")


@export("hs")
def get_default_device() -> backends.device:
    return backends.device("cpu")


@export("hs")
def set_float32_matmul_precision(precision: str) -> None:
    """Allows less precision, which matrix products do not take up."""


@export("hs")
def get_num_threads() -> int:
    return int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or len(os.sched_getaffinity(0)))


@export("hs")
def set_num_threads(number: int) -> None:
    """Does nothing: the CPU back end has the threads of NumPy's BLAS, which OMP_NUM_THREADS sets."""


@export("hs")
def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    numerics.deterministic = bool(mode)
    if mode:
        message = "on a GPU this covers only convolutions: the gradients of indexing and pooling add in no fixed order"
        warnings.warn(f"use_deterministic_algorithms: {message}", stacklevel=3)


@export("hs")
def are_deterministic_algorithms_enabled() -> bool:
    return numerics.deterministic


@export("hs")
def initial_seed() -> int:
    return backends.get("cpu").get_random_state()[0] % 2**64


@export("hs")
def get_rng_state() -> Tensor:
    """The CPU's."""
    return tensor(backends.get("cpu").get_random_state())


@export("hs")
def set_rng_state(new_state: Tensor) -> None:
    backends.get("cpu").set_random_state(new_state.tolist())
