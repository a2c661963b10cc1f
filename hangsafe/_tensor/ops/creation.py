"""New tensors: from data, constant and random."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hangsafe._base import capturing
from hangsafe._device import backends, compute, dtypes
from hangsafe._device.array import Array
from hangsafe._device.backends import DeviceLike
from hangsafe._device.dtypes import DType
from hangsafe._device.interface import Backend, Scalar
from hangsafe._device.layout import Shape
from hangsafe._tensor.ops import arguments, convert, interop
from hangsafe._tensor.ops.elementwise import ranked
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

Size = int | Sequence[int]


@export("hs")
def tensor(data: Any, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """A copy of a number, nested lists, a NumPy array or a tensor. Python floats become float32."""
    if isinstance(data, Tensor):
        x = data._array
        backend = x.backend if device is None else backends.get(device)
        out = convert.transfer(x, backend, arguments.element_type("tensor", dtype, x.dtype))
        return Tensor(compute.copy(x) if out is x else out, requires_grad)
    if type(data) in (bool, int, float):
        return full((), data, dtype=dtype, device=device, requires_grad=requires_grad)
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"tensor: got rows of different lengths, expected a rectangular array ({error})") from None
    if values.dtype.kind not in "biuf":
        raise TypeError(f"tensor: got {type(data).__name__} holding {values.dtype}, expected real numbers or bools")
    if dtype is None:
        dtype = dtypes.float32 if _holds_python_floats(data) else dtypes.from_numpy(values.dtype)
    dtype = arguments.element_type("tensor", dtype, dtypes.float32)
    with np.errstate(over="ignore"):
        values = values.astype(dtype.host, copy=False)
    return Tensor(backends.get(device).from_host(values, dtype), requires_grad)


def _holds_python_floats(data: object) -> bool:
    if isinstance(data, list | tuple):
        return not data or any(map(_holds_python_floats, data))
    return type(data) is float


@export("hs")
def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """Like `tensor`, but shares memory, and a tensor's history, where it can."""
    if isinstance(data, np.ndarray) and (device is None or backends.device(device).type == "cpu"):
        if dtype is None or (isinstance(dtype, DType) and dtype.host == data.dtype):
            data = from_numpy(data)
    if isinstance(data, Tensor):
        return convert.to(data, device=device, dtype=dtype)
    return tensor(data, dtype, device)


@export("hs")
def from_numpy(ndarray: np.ndarray[Any, Any]) -> Tensor:
    """Shares the array's memory, unless it is read-only, reversed, unaligned or byte-swapped: those are copied."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: got {type(ndarray).__name__}, expected a NumPy array")
    shareable = ndarray.flags.writeable and ndarray.flags.aligned and ndarray.dtype.isnative
    if ndarray.dtype.kind not in "biuf" or not shareable:
        return tensor(ndarray)
    if any(stride < 0 or stride % ndarray.itemsize for stride in ndarray.strides):
        return tensor(ndarray)
    dtypes.from_numpy(ndarray.dtype)
    return interop.from_dlpack(ndarray)


def fill_value(op: str, value: object, dtype: DType) -> Scalar:
    """A number as an element of `dtype` holds it."""
    number = arguments.scalar(op, value)
    if dtype.is_floating_point:
        return number
    if dtype is dtypes.bool_:
        return bool(number)
    limits = np.iinfo(dtype.host)
    if not limits.min <= number <= limits.max:
        raise ValueError(f"{op}: got {number}, expected a value from {limits.min} to {limits.max} for {dtype}")
    return int(number)


@export("hs")
def full(
    size: Size,
    fill_value: Scalar,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    dtype = arguments.element_type("full", dtype, ranked(arguments.scalar("full", fill_value))[1])
    return Tensor(
        _filled("full", backends.get(device), arguments.sizes("full", size), fill_value, dtype), requires_grad
    )


def _filled(
    op: str, backend: Backend, shape: Shape, value: Scalar, dtype: DType, strides: Shape | None = None
) -> Array:
    return compute.full(backend, shape, fill_value(op, value, dtype), dtype, strides)


def _random(op: str, kind: Any, backend: Backend, shape: Shape, dtype: DType) -> Array:
    if not dtype.is_floating_point:
        raise TypeError(f"{op}: got dtype={dtype}, expected a floating-point type")
    if backend.type == "cpu":
        capturing.refuse(f"{op} on the CPU", "pass device='cuda', or move it out of the step")
    return backend.random(kind, shape, dtype)


def _make(op: str, backend: Backend, shape: Shape, dtype: DType, strides: Shape | None = None) -> Array:
    match op.removesuffix("_like"):
        case "empty":
            return backend.empty(shape, dtype, strides)
        case "rand":
            return _random(op, "uniform", backend, shape, dtype)
        case "randn":
            return _random(op, "normal", backend, shape, dtype)
        case name:
            return _filled(op, backend, shape, int(name == "ones"), dtype, strides)


def _by_size(op: str) -> Callable[..., Tensor]:
    def create(
        *sizes: Size,
        size: Size | None = None,
        dtype: DType | None = None,
        device: DeviceLike = None,
        requires_grad: bool = False,
    ) -> Tensor:
        shape = arguments.sizes(op, sizes if size is None else size)
        dtype = arguments.element_type(op, dtype, dtypes.float32)
        return Tensor(_make(op, backends.get(device), shape, dtype), requires_grad)

    create.__name__ = create.__qualname__ = op
    return export("hs")(create)


def _by_example(op: str) -> Callable[..., Tensor]:
    def create(
        input: Tensor,
        *,
        dtype: DType | None = None,
        device: DeviceLike = None,
        requires_grad: bool = False,
        memory_format: convert.MemoryFormat = convert.preserve_format,
    ) -> Tensor:
        x = input._array
        backend = x.backend if device is None else backends.get(device)
        dtype = arguments.element_type(op, dtype, x.dtype)
        return Tensor(_make(op, backend, x.shape, dtype, convert.strides_for(op, memory_format, x)), requires_grad)

    create.__name__ = create.__qualname__ = op
    return export("hs")(create)


empty: Callable[..., Tensor] = _by_size("empty")
zeros: Callable[..., Tensor] = _by_size("zeros")
ones: Callable[..., Tensor] = _by_size("ones")
rand: Callable[..., Tensor] = _by_size("rand")
randn: Callable[..., Tensor] = _by_size("randn")
empty_like: Callable[..., Tensor] = _by_example("empty_like")
zeros_like: Callable[..., Tensor] = _by_example("zeros_like")
ones_like: Callable[..., Tensor] = _by_example("ones_like")
rand_like: Callable[..., Tensor] = _by_example("rand_like")
randn_like: Callable[..., Tensor] = _by_example("randn_like")


@export("hs")
def full_like(
    input: Tensor,
    fill_value: Scalar,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    memory_format: convert.MemoryFormat = convert.preserve_format,
) -> Tensor:
    x = input._array
    backend = x.backend if device is None else backends.get(device)
    dtype = arguments.element_type("full_like", dtype, x.dtype)
    out = _filled("full_like", backend, x.shape, fill_value, dtype, convert.strides_for("full_like", memory_format, x))
    return Tensor(out, requires_grad)


def _number(op: str, value: object) -> Scalar:
    return arguments.scalar(op, value.item() if isinstance(value, Tensor) else value)


@export("hs")
def linspace(
    start: float,
    end: float,
    steps: int,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Counts from the nearer end, so that both ends are exact."""
    start, end = _number("linspace", start), _number("linspace", end)
    dtype = arguments.element_type("linspace", dtype, dtypes.float32)
    if not dtype.is_floating_point:
        start, end = int(start), int(end)
    counts = arange(arguments.sizes("linspace", steps)[0], dtype=dtypes.float64, device=device)
    step = (end - start) / max(steps - 1, 1)
    out = (start + counts * step).where(counts < max(steps // 2, 1), end - (steps - 1 - counts) * step)
    return out.to(dtype).requires_grad_(requires_grad)


@export("hs")
def logspace(
    start: float,
    end: float,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    dtype = arguments.element_type("logspace", dtype, dtypes.float32)
    if not dtype.is_floating_point:
        raise TypeError(f"logspace: got dtype={dtype}, expected a floating-point type")
    powers = linspace(start, end, steps, dtype=dtypes.float64, device=device)
    return (base**powers).to(dtype).requires_grad_(requires_grad)


@export("hs")
def eye(
    n: int, m: int | None = None, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    rows, columns = (arange(size, device=device) for size in arguments.sizes("eye", (n, n if m is None else m)))
    out = (rows.unsqueeze(1) == columns).to(arguments.element_type("eye", dtype, dtypes.float32))
    return out.requires_grad_(requires_grad)


@export("hs")
def scalar_tensor(value: Scalar, *, dtype: DType | None = None, **options: Any) -> Tensor:
    return full((), value, dtype=dtype or dtypes.float32, **options)


@export("hs")
def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    if end is None:
        start, end = 0, start
    start, end, step = (_number("arange", value) for value in (start, end, step))
    if dtype is dtypes.int64 and math.isfinite(start + end + step) and int(step):  # its count follows from these
        start, end, step = int(start), int(end), int(step)
    if step == 0 or not 0 <= (end - start) / step < math.inf:
        raise ValueError(f"arange: got start={start}, end={end} and step={step}, expected steps that reach the end")
    whole = all(isinstance(value, int) for value in (start, end, step))
    out = backends.get(device).count_up(math.ceil((end - start) / step))
    if isinstance(dtype, DType) and not dtype.is_floating_point:
        start, step = int(start), int(step)
    if (start, step) != (0, 1):
        out = compute.map("add", compute.map("mul", out, step, dtype=dtypes.int64 if whole else dtypes.float64), start)
    dtype = arguments.element_type("arange", dtype, dtypes.int64 if whole else dtypes.float32)
    return Tensor(compute.cast(out, dtype), requires_grad)


@export("hs")
def randint(
    low: int = 0,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """Called as randint(high, size) or randint(low, high, size)."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    low, high = arguments.integer("randint", "low", low), arguments.integer("randint", "high", high)
    if not 0 < high - low <= 2**53:
        raise ValueError(f"randint: got low={low} and high={high}, expected low < high, at most 2**53 apart")
    dtype = arguments.element_type("randint", dtype, dtypes.int64)
    fill_value("randint", low, dtype)
    fill_value("randint", high - 1, dtype)
    draws = _random("randint", "uniform", backends.get(device), arguments.sizes("randint", size), dtypes.float64)
    steps = compute.cast(compute.map("mul", draws, high - low), dtypes.int64)
    return Tensor(compute.cast(compute.map("add", compute.map("minimum", steps, high - low - 1), low), dtype))


@export("hs")
def randperm(n: int, *, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    capturing.refuse("randperm, which runs on the host,", "draw it outside the step and pass it in")
    host = backends.get("cpu")
    keys = host.to_host(host.random("uniform", arguments.sizes("randperm", n), dtypes.float64), "randperm")
    return tensor(np.argsort(keys), arguments.element_type("randperm", dtype, dtypes.int64), device)
