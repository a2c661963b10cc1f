"""Resizing images, and sampling them at given points."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from hangsafe._base.checks import option
from hangsafe._device import dtypes
from hangsafe._device.interface import Resize
from hangsafe._device.layout import Shape
from hangsafe._device.windows import cubic_far, cubic_near
from hangsafe._tensor.graph import result
from hangsafe._tensor.ops import arguments, creation, pooling, rearranging, shapes
from hangsafe._tensor.ops.arguments import Dims
from hangsafe._tensor.ops.arithmetic import where
from hangsafe._tensor.ops.precision import in_full_precision
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_AREA_POOLS = pooling.adaptive_avg_pool1d, pooling.adaptive_avg_pool2d, pooling.adaptive_avg_pool3d


def _resize(input: Tensor, how: tuple[Resize, tuple[float, float]], shape: Shape) -> Tensor:
    x = input._array
    backend, before = x.backend, x.shape
    out = backend.resize(x, *how, shape)
    return result("interpolate", out, (input,), lambda grad, needs: (backend.resize_backward(grad, *how, before),))


@export("F", aliases="upsample")
def interpolate(
    input: Tensor,
    size: Dims | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    option("interpolate", "mode", mode, ("nearest", "nearest-exact", "area", *_RANKS))
    if input.dtype is dtypes.uint8 and mode.startswith("nearest"):
        return interpolate(input.float(), size, scale_factor, mode, align_corners, recompute_scale_factor).byte()
    before = arguments.floating("interpolate", input._array).shape[2:]
    rank = len(before)
    if rank not in (1, 2, 3) or 0 in before or _RANKS.get(mode, rank) != rank:
        raise ValueError(
            f"interpolate: got input of shape {input.shape} with mode={mode!r}, expected (N, C, L) for 'linear', "
            "(N, C, H, W) for 'bilinear' and 'bicubic', or (N, C, D, H, W) for 'trilinear', with some pixels"
        )
    if (mode not in _RANKS and align_corners is not None) or (antialias and _RANKS.get(mode) != 2):
        raise ValueError(f"interpolate: got align_corners or antialias, expected neither with mode={mode!r}")
    if (size is None) == (scale_factor is None):
        raise ValueError(f"interpolate: got size={size} and scale_factor={scale_factor}, expected exactly one of them")
    factors = None
    if scale_factor is not None:
        factors = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * rank
        if len(factors) != rank or not all(0 < factor < math.inf for factor in factors):
            raise ValueError(f"interpolate: got scale_factor={scale_factor}, expected one positive number, or {rank}")
        size = [math.floor(length * factor) for length, factor in zip(before, factors, strict=True)]
    after = arguments.per_axis("interpolate", "size", size, rank, 1)
    if mode == "area":
        return _AREA_POOLS[rank - 1](input, after)

    def scale(axis: int) -> float:
        if align_corners:
            return (before[axis] - 1) / (after[axis] - 1) if after[axis] > 1 else 0.0
        return 1 / factors[axis] if factors and not recompute_scale_factor else before[axis] / after[axis]

    how = Resize(mode.removeprefix("bi").removeprefix("tri"), bool(align_corners), bool(antialias))
    scales = [scale(axis) for axis in range(rank)]
    return pooling.by_planes(_resize, input, lambda axes: (how, (1.0, *scales[axes])[-2:]), after)


@export("F")
def upsample_nearest(input: Tensor, size: Dims | None = None, scale_factor: float | None = None) -> Tensor:
    return interpolate(input, size, scale_factor)


@export("F")
def upsample_bilinear(input: Tensor, size: Dims | None = None, scale_factor: float | None = None) -> Tensor:
    return interpolate(input, size, scale_factor, "bilinear", True)


@export("F")
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """For each output pixel, the point of the input that `theta` maps it to, as `grid_sample` takes it."""
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise ValueError(
            f"affine_grid: got theta of shape {theta.shape} for size {size}, expected (N, 2, 3) or (N, 3, 4)"
        )

    def centres(count: int) -> Tensor:
        steps = creation.arange(1 - count, count, 2, dtype=dtypes.working(theta.dtype), device=theta.device)
        return steps / max(count - bool(align_corners), 1)

    points = shapes.stack(rearranging.meshgrid([centres(count) for count in size[2:]])[::-1], -1)
    matrices = theta.reshape(size[0], *[1] * rank, rank, rank + 1)
    return ((matrices[..., :rank] * points.unsqueeze(-2)).sum(-1) + matrices[..., rank]).to(theta.dtype)


def _inside(position: Tensor, size: int, padding_mode: str, aligned: bool) -> Tensor:
    if padding_mode == "reflection" and size > 1:
        low, span = (0, size - 1) if aligned else (-0.5, size)
        position = span - ((position - low).abs() % (2 * span) - span).abs() + low
    if padding_mode == "zeros":
        return position
    return where(position <= 0, 0, where(position >= size - 1, size - 1, position))


def _taps(point: Tensor, size: int, mode: str, padding_mode: str, aligned: bool) -> list[tuple[Tensor, Tensor]]:
    """The pixels along one axis that a point from -1 to 1 is made of, each with its weight."""
    position = (point + 1) / 2 * (size - 1) if aligned else ((point + 1) * size - 1) / 2
    if mode != "bicubic":
        position = _inside(position, size, padding_mode, aligned)
    first = position.round() if mode == "nearest" else position.floor()
    past = position - first
    weights = {0: past * 0 + 1} if mode == "nearest" else {0: 1 - past, 1: past}
    if mode == "bicubic":
        weights = {-1: cubic_far(past + 1), 0: cubic_near(past), 1: cubic_near(1 - past), 2: cubic_far(2 - past)}
    taps = []
    for offset, weight in weights.items():
        pixel = first.detach() + offset
        pixel = _inside(pixel, size, padding_mode, aligned) if mode == "bicubic" else pixel
        is_real = (pixel >= 0) & (pixel < size)
        taps.append((where(is_real, pixel, 0).long(), weight * is_real))
    return taps


@export("F")
@in_full_precision
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    option("grid_sample", "mode", mode, ("bilinear", "nearest", "bicubic"))
    option("grid_sample", "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    sizes = input.shape[2:]
    if len(sizes) not in (2, 3) or grid.ndim != input.ndim or (len(grid), grid.shape[-1]) != (len(input), len(sizes)):
        raise ValueError(
            f"grid_sample: got input of shape {input.shape} and a grid of shape {grid.shape}, expected (N, C, H, W) "
            "and (N, h, w, 2), or (N, C, D, H, W) and (N, d, h, w, 3)"
        )
    points = grid.flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]  # a grid lists x first
    axes = [_taps(*axis, mode, padding_mode, bool(align_corners)) for axis in zip(points, sizes, strict=True)]
    pixels, out = input.flatten(2), input.new_zeros(())
    for (place, share), *others in itertools.product(*axes):
        for (pixel, weight), size in zip(others, sizes[1:], strict=True):
            place, share = place * size + pixel, share * weight
        out = out + pixels.take_along_dim(place, 2) * share
    return out.unflatten(2, grid.shape[1:-1])
