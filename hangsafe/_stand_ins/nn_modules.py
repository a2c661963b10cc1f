"""`nn.modules`, each file below it, and `nn.common_types`: all of `nn`, and the private names that model files use."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from hangsafe import nn
from hangsafe._base import missing
from hangsafe.nn.layers import _ConvNd, _ConvTransposeNd  # noqa: F401
from hangsafe.nn.losses import _Loss as _BuiltInLoss
from hangsafe.nn.norm import _BatchNorm, _InstanceNorm, _NormBase  # noqa: F401
from hangsafe.nn.state import IncompatibleKeys as _IncompatibleKeys  # noqa: F401

__path__: list[str] = []

_size_any_t = _size_1_t = _size_2_t = _size_3_t = _size_4_t = int | tuple[int, ...]


class _LossType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or (cls is _Loss and isinstance(instance, _BuiltInLoss))


class _Loss(nn.Module, metaclass=_LossType):
    def __init__(self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> None:
        if size_average is not None or reduce is not None:
            reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
        self.reduction = reduction


class _WeightedLoss(_Loss):
    def __init__(self, weight: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("weight", weight)


def _ntuple(n: int, name: str = "") -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * n


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    for key in list(state_dict):
        state_dict[key.removeprefix(prefix)] = state_dict.pop(key)


def __getattr__(name: str) -> Any:
    return vars(nn)[name] if name[0].isupper() and name in vars(nn) else _look_up(name)


_look_up = missing.getattr_for(__name__, "hangsafe.nn.modules")
