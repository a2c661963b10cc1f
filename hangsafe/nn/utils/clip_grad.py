"""Gradient clipping. It stays on the device, so it adds no sync to a step and can be captured."""

from __future__ import annotations

import math
from collections.abc import Iterable

import hangsafe as hs
from hangsafe._base.checks import keywords
from hangsafe._device.array import Array
from hangsafe._device.interface import Backend
from hangsafe._tensor.tensor import Tensor


@keywords
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`, and returns the norm that they had."""
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"clip_grad_norm_: got norm_type={norm_type!r}, expected a positive number or inf")
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: got max_norm={max_norm!r}, expected 0 or more")
    by_device = _gradients("clip_grad_norm_", parameters)
    if not by_device:
        return hs.tensor(0.0)

    norms = [Tensor(backend.total_norm(arrays, order), False) for backend, arrays in by_device.items()]
    total = norms[0]
    if len(norms) > 1:
        total = Tensor(total._array.backend.total_norm([norm.to(total.device)._array for norm in norms], order), False)
    if error_if_nonfinite and not math.isfinite(total.item()):
        raise RuntimeError(f"clip_grad_norm_: the norm of the gradients is {total.item()}, so they cannot be clipped")

    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for norm, (backend, arrays) in zip(norms, by_device.items(), strict=True):
        backend.scale_all(arrays, factor.to(norm.device)._array, None)
    return total


@keywords
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Limits each element of the gradients to the range from `-clip_value` to `clip_value`."""
    if not clip_value >= 0:
        raise ValueError(f"clip_grad_value_: got clip_value={clip_value!r}, expected 0 or more")
    limit = float(clip_value)
    for backend, arrays in _gradients("clip_grad_value_", parameters).items():
        for array in arrays:
            backend.map("clamp", (array, -limit, limit), array.shape, array.dtype, out=array)


def _gradients(caller: str, parameters: Tensor | Iterable[Tensor]) -> dict[Backend, list[Array]]:
    by_device: dict[Backend, list[Array]] = {}
    # A parameter that is listed twice must be scaled once.
    for parameter in dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters):
        if not isinstance(parameter, Tensor):
            raise TypeError(f"{caller}: got {type(parameter).__name__}, expected tensors, as from model.parameters()")
        if parameter.grad is not None:
            array = parameter.grad._array
            by_device.setdefault(array.backend, []).append(array)
    return by_device
