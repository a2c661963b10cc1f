"""The types in which an op made of other ops computes: 16-bit floats are widened first, and rounded once at the end."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from hangsafe._base.checks import type_name
from hangsafe._device import dtypes
from hangsafe._tensor import autocasting
from hangsafe._tensor.ops.convert import cast
from hangsafe._tensor.ops.elementwise import common_type, ranked
from hangsafe._tensor.tensor import Tensor

P = ParamSpec("P")


def widened(input: Tensor) -> Tensor:
    return cast(input, dtypes.working(input.dtype))


def _in_floats(function: Callable[P, Tensor], stays_wide: bool) -> Callable[P, Tensor]:
    @functools.wraps(function)
    def wide(*args: Any, **kwargs: Any) -> Tensor:
        arrays = [each._array for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if not arrays:
            raise TypeError(f"{function.__name__}: got {type_name((*args, None)[0])}, expected a hangsafe Tensor")
        if stays_wide and all(each.dtype is dtypes.uint8 for each in arrays):  # PyTorch's differences wrap around
            raise TypeError(f"{function.__name__}: got only bytes, expected a floating-point type. Use .float().")
        dtype = common_type(*map(ranked, arrays), (0, dtypes.float32))

        def widen(value: Any) -> Any:
            return cast(value, dtypes.working(dtype)) if isinstance(value, Tensor) else value

        out = function(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
        return out if stays_wide and autocasting.is_on(arrays[0]) else cast(out, dtype)

    return wide


def in_floats(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Gives `function` its tensors as float32 or float64, and rounds its result to their common floating-point type."""
    return _in_floats(function, False)


def in_full_precision(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Like `in_floats`, but under autocast the result is not rounded."""
    return _in_floats(function, True)
