"""Random draws that are written in terms of uniform and normal ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hangsafe._device import dtypes
from hangsafe._tensor.ops import arguments, creation, sorting
from hangsafe._tensor.ops.arithmetic import where
from hangsafe._tensor.ops.elementwise import Operand
from hangsafe._tensor.ops.precision import widened
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor


def _uniform(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """In float64, so that small probabilities are kept."""
    return creation.rand(like.shape if shape is None else shape, dtype=dtypes.float64, device=like.device)


def _exponential(like: Tensor) -> Tensor:
    return (-(-_uniform(like)).log1p()).clamp(min=1e-17)


@export
def bernoulli(input: Tensor, p: Operand | None = None) -> Tensor:
    """1 with the probability `p`, which by default is `input`, and else 0."""
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise ValueError(f"bernoulli: got p={p}, expected a probability from 0 to 1")
    return (_uniform(input) < (input if p is None else p)).to(input.dtype)


@export("Tensor")
def bernoulli_(self: Tensor, p: Operand = 0.5) -> Tensor:
    return self.copy_(bernoulli(self, p))


@export("Tensor")
def exponential_(self: Tensor, lambd: float = 1.0) -> Tensor:
    if not lambd > 0:
        raise ValueError(f"exponential_: got lambd={lambd}, expected more than 0")
    arguments.floating("exponential_", self._array, "a tensor")
    return self.copy_(_exponential(self) / lambd)


@export("Tensor")
def random_(self: Tensor, low: int | None = None, to: int | None = None) -> Tensor:
    """Called as random_(high) or random_(low, high). With no bounds, any whole number from 0 that the type holds."""
    if low is None and to is None:
        digits = 1 / dtypes.finfo(self.dtype).eps * 2 if self.is_floating_point() else None
        to = 2 if self.dtype is dtypes.bool_ else min(int(digits or dtypes.iinfo(self.dtype).max + 1), 2**53)
    return self.copy_(randint_like(self, low or 0, to))


@export("hs")
def randint_like(input: Tensor, low: int = 0, high: int | None = None, **options: Any) -> Tensor:
    return creation.randint(low, high, input.shape, **{"dtype": input.dtype, "device": input.device, **options})


@export("hs")
def normal(mean: Operand = 0.0, std: Operand = 1.0, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """Takes a `size` and the options of `randn`, unless `mean` or `std` is a tensor."""
    if not isinstance(std, Tensor) and not std >= 0:
        raise ValueError(f"normal: got std={std}, expected 0 or more")
    like = mean + std
    if isinstance(like, Tensor):
        return (creation.randn_like(like, **options) * std + mean).detach()
    requires_grad = options.pop("requires_grad", False)
    return (creation.randn(size, **options) * std + mean).requires_grad_(requires_grad)


@export
def multinomial(input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """Positions drawn with the weights in each row. Bad weights are an IndexError, on a GPU at the next sync."""
    weights = Tensor(arguments.floating("multinomial", input._array)).double()
    if (
        input.ndim not in (1, 2)
        or not input.shape[-1]
        or not 0 < num_samples <= (math.inf if replacement else input.shape[-1])
    ):
        raise ValueError(
            f"multinomial: got shape {input.shape} and num_samples={num_samples}, expected one or two dimensions, "
            "and from 1 sample up to, without replacement, one for each weight"
        )
    if replacement and num_samples > 1:
        ends = weights.cumsum(-1)
        drawn = sorting.searchsorted(
            ends, _uniform(input, (*input.shape[:-1], num_samples)) * ends[..., -1:], right=True
        )
    else:  # a race of exponential clocks, which run at the speeds `weights`
        speeds = weights / _exponential(input)
        drawn = speeds.argmax(-1, True) if num_samples == 1 else sorting.topk(speeds, num_samples).indices
    total, size = weights.sum(-1, True), input.shape[-1]
    is_valid = (weights.amin(-1, True) >= 0) & (total > 0) & total.isfinite()
    try:  # a lookup out of range is the one check that needs no sync
        return creation.arange(size, device=input.device)[where(is_valid, drawn.clamp(max=size - 1), size)]
    except IndexError:
        raise IndexError("multinomial: got weights that are negative, not finite, or all zero") from None


@export("F")
def gumbel_softmax(logits: Tensor, tau: float = 1.0, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    wide = widened(logits)
    soft = ((wide - _exponential(wide).log().to(wide.dtype)) / tau).softmax(dim)
    if hard:
        soft = creation.zeros_like(soft).scatter(dim, soft.argmax(dim, True), 1.0) + (soft - soft.detach())
    return soft.to(logits.dtype)
