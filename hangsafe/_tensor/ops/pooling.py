"""Pooling. The kernels have two dimensions, and serve one and three as well."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.interface import Window
from hangsafe._device.layout import Shape
from hangsafe._tensor import fusion
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import arguments, creation
from hangsafe._tensor.ops.arguments import Dims, hashable
from hangsafe._tensor.ops.precision import in_floats, widened
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

Kernel = Callable[[Tensor, Any, Shape], Tensor]
_AXES = {1: "L", 2: "H, W", 3: "D, H, W"}


def spatial_size(op: str, input: Tensor, rank: int) -> Shape:
    # A deferred tensor is of a float type, and reading its array would launch it.
    shape = (input._pending or arguments.floating(op, input._array)).shape
    if len(shape) - rank not in (1, 2) or 0 in shape[-rank:]:
        axes = _AXES[rank]
        raise ValueError(f"{op}: got input of shape {shape}, expected (N, C, {axes}) or (C, {axes}), with some pixels")
    return shape[-rank:]


def by_planes(kernel: Kernel, input: Tensor, how: Callable[[slice], Any], size: Shape) -> Tensor:
    """Runs a kernel for images over any number of last dimensions, as long as it treats each of them separately.

    `how(axes)` gives the kernel's options for two of those dimensions, or for one that follows a dimension of size 1.
    """
    rank, shape = len(size), input.shape
    if rank == 2 and len(shape) == 4:
        return kernel(input, how(slice(2)), shape[:2] + size)
    batch = shape[:-rank]
    if rank == 3:
        planes = by_planes(kernel, input.flatten(0, -4), lambda _: how(slice(1, 3)), size[1:])
        lines = by_planes(kernel, planes.flatten(2).transpose(1, 2), lambda _: how(slice(1)), size[:1])
        return lines.transpose(1, 2).reshape(batch + size)
    images = input.reshape(*(1, *batch)[-2:], *(1, *shape[-rank:])[-2:])
    return kernel(images, how(slice(rank)), images.shape[:2] + (1, *size)[-2:]).reshape(batch + size)


def _pool(kernel: Kernel, input: Tensor, window: Window, size: Shape) -> Tensor:
    """Here, `window` has an entry for each of `size`."""

    def for_images(axes: slice) -> Window:
        if window.kernel is None or len(size) == 2:
            return window
        given: Any = zip((1, 1, 0, 1), window[:4], strict=True)
        kernel, stride, padding, dilation = ((neutral, *values[axes])[-2:] for neutral, values in given)
        return Window(kernel, stride, padding, dilation, window.count_include_pad)

    return by_planes(kernel, input, for_images, size)


@lru_cache(maxsize=1024)
def _plan(
    op: str, size: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Window, Shape]:
    rank = len(size)
    kernel = arguments.per_axis(op, "kernel_size", kernel, rank, 1)
    stride = kernel if stride in (None, ()) else arguments.per_axis(op, "stride", stride, rank, 1)
    padding = arguments.per_axis(op, "padding", padding, rank, 0)
    dilation = arguments.per_axis(op, "dilation", dilation, rank, 1)
    out = []
    for length, width, step, margin, gap in zip(size, kernel, stride, padding, dilation, strict=True):
        if 2 * margin > width:
            raise ValueError(f"{op}: got padding={padding}, expected at most half of kernel_size={kernel}")
        room = length + 2 * margin - gap * (width - 1) - 1
        count = (room + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (count - 1) * step >= length + margin:  # the last window must not start in the padding
            count -= 1
        if count < 1:
            raise ValueError(f"{op}: got images of size {size}, expected them to cover a window of {kernel}")
        out.append(count)
    return Window(kernel, stride, padding, dilation), tuple(out)


def _max(input: Tensor, window: Window, shape: Shape) -> Tensor:
    if (fused := fusion.max_pool(input, window, shape)) is not None:
        return fused
    x = input._array
    before = x.shape
    out, where = x.backend.max_pool2d(x, window, shape)

    def rule(grad: Array, needs: Sequence[bool], where: Array) -> tuple[Array]:
        return (grad.backend.max_pool2d_backward(grad, where, window, before),)

    return result("max_pool2d", out, (input,), rule, (where,))


def _average(input: Tensor, window: Window, shape: Shape) -> Tensor:
    x = input._array
    backend, before = x.backend, x.shape
    out = backend.avg_pool2d(x, window, shape)
    return result("avg_pool2d", out, (input,), lambda grad, needs: (backend.avg_pool2d_backward(grad, window, before),))


def _members(input: Tensor, window: Window, axis: int, size: Shape) -> Tensor:
    """A row of positions for each window along one axis. Those that would lie outside repeat the nearest inside."""
    length, count = input.shape[axis - len(size)], size[axis]
    outputs = creation.arange(count, device=input.device).unsqueeze(1)
    if window.kernel is None:
        first, stop = outputs * length // count, -(-(outputs + 1) * length // count)
        return (first + creation.arange(length // count + 2, device=input.device)).minimum(stop - 1)
    start, gap = outputs * window.stride[axis] - window.padding[axis], window.dilation[axis]
    taps = creation.arange(window.kernel[axis], device=input.device)
    return start + gap * taps.clamp(-(start // gap), (length - 1 - start) // gap)


def _maxima(input: Tensor, window: Window, size: Shape, return_indices: bool) -> Any:
    if not return_indices:
        return _pool(_max, input, window, size)
    rank = len(size)
    members = creation.zeros(1, 1, dtype=dtypes.int64, device=input.device)  # (window, member)
    for axis in range(rank):
        along = _members(input, window, axis, size)
        members = (members[:, None, :, None] * input.shape[axis - rank] + along[:, None]).flatten(2).flatten(0, 1)
    flat = input.flatten(-rank)
    candidates = flat.detach()[..., members]
    indices = members.expand(candidates.shape).gather(-1, candidates.argmax(-1, True)).squeeze(-1)
    return flat.gather(-1, indices).unflatten(-1, size), indices.unflatten(-1, size)


def _named(function: Callable[..., Any], op: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = op
    return export("F")(function)


def _max_pool(rank: int) -> Callable[..., Any]:
    op = f"max_pool{rank}d"

    def pool(
        input: Tensor,
        kernel_size: Dims,
        stride: Dims | None = None,
        padding: Dims = 0,
        dilation: Dims = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        options = map(hashable, (kernel_size, stride, padding, dilation, ceil_mode))
        return _maxima(input, *_plan(op, spatial_size(op, input, rank), *options), return_indices)

    return _named(pool, op)


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    op = f"avg_pool{rank}d"

    def pool(
        input: Tensor,
        kernel_size: Dims,
        stride: Dims | None = None,
        padding: Dims = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        options = map(hashable, (kernel_size, stride, padding, 1, ceil_mode))
        window, size = _plan(op, spatial_size(op, input, rank), *options)
        if divisor_override is None:
            return _pool(_average, input, window._replace(count_include_pad=bool(count_include_pad)), size)
        if not divisor_override:
            raise ValueError(f"{op}: got divisor_override=0, expected another number, or None")
        out = _pool(_average, widened(input), window._replace(count_include_pad=False), size)
        for axis in range(rank):
            members = _members(input, window, axis, size)
            out = out * (members[:, -1] - members[:, 0] + 1).reshape(-1, *[1] * (rank - axis - 1))
        return (out / divisor_override).to(input.dtype)

    return _named(pool, op)


def _adapted(op: str, input: Tensor, output_size: Any, rank: int) -> Shape:
    size = spatial_size(op, input, rank)
    if isinstance(output_size, tuple | list) and len(output_size) == rank:
        output_size = [own if wanted is None else wanted for own, wanted in zip(size, output_size, strict=True)]
    return arguments.per_axis(op, "output_size", output_size, rank, 1)


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    op = f"adaptive_avg_pool{rank}d"

    def pool(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        return _pool(_average, input, Window(None), _adapted(op, input, output_size, rank))

    return _named(pool, op)


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    op = f"adaptive_max_pool{rank}d"

    def pool(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
        return _maxima(input, Window(None), _adapted(op, input, output_size, rank), return_indices)

    return _named(pool, op)


max_pool1d: Callable[..., Any] = _max_pool(1)
max_pool2d: Callable[..., Any] = _max_pool(2)
max_pool3d: Callable[..., Any] = _max_pool(3)
avg_pool1d: Callable[..., Tensor] = _avg_pool(1)
avg_pool2d: Callable[..., Tensor] = _avg_pool(2)
avg_pool3d: Callable[..., Tensor] = _avg_pool(3)
adaptive_max_pool1d: Callable[..., Any] = _adaptive_max_pool(1)
adaptive_max_pool2d: Callable[..., Any] = _adaptive_max_pool(2)
adaptive_max_pool3d: Callable[..., Any] = _adaptive_max_pool(3)
adaptive_avg_pool1d: Callable[..., Tensor] = _adaptive_avg_pool(1)
adaptive_avg_pool2d: Callable[..., Tensor] = _adaptive_avg_pool(2)
adaptive_avg_pool3d: Callable[..., Tensor] = _adaptive_avg_pool(3)


@export("F")
def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each value back where `max_pool2d` found it."""
    op = "max_unpool2d"
    if indices.shape != input.shape:
        raise ValueError(f"{op}: got indices of shape {indices.shape}, expected the input's {input.shape}")
    given = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    axes = zip(spatial_size(op, input, 2), *[arguments.pair(op, *each, 0) for each in given.items()], strict=True)
    size = output_size[-2:] if output_size else [(n - 1) * step + width - 2 * margin for n, width, step, margin in axes]
    out = input.new_zeros(*input.shape[:-2], math.prod(size))
    return out.scatter(-1, indices.flatten(-2), input.flatten(-2)).unflatten(-1, size)


@export("F")
@in_floats
def lp_pool2d(
    input: Tensor, norm_type: float, kernel_size: Dims, stride: Dims | None = None, ceil_mode: bool = False
) -> Tensor:
    means = avg_pool2d(input**norm_type, kernel_size, stride, 0, ceil_mode)
    area = math.prod(arguments.pair("lp_pool2d", "kernel_size", kernel_size, 1))
    return (means.sign() * means.abs().relu() * area) ** (1 / norm_type)  # the ReLU makes the slope at 0 finite
