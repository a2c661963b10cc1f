"""Layers that have weights, and those that only reshape."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

import hangsafe as hs
from hangsafe._base.checks import keywords, option
from hangsafe._device.dtypes import DType
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import functional as F
from hangsafe.nn import init
from hangsafe.nn.module import Module
from hangsafe.nn.parameter import Parameter

Size2 = int | tuple[int, int]


def count(layer: Module, name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{type(layer).__name__}: got {name}={value!r}, expected an integer")
    if int(value) < least:
        raise ValueError(f"{type(layer).__name__}: got {name}={value}, expected {least} or more")
    return int(value)


def _pair(layer: Module, name: str, value: Any, least: int = 1) -> tuple[int, int]:
    values = value if isinstance(value, (tuple, list)) else (value, value)
    if len(values) != 2:
        raise ValueError(f"{type(layer).__name__}: got {name}={value!r}, expected one integer or two")
    return count(layer, name, values[0], least), count(layer, name, values[1], least)


class Identity(Module):
    """Returns its input. It ignores its arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    @keywords
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = start_dim
        self.end_dim = end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return self._show("start_dim", "end_dim")


class _Weighted(Module):
    weight: Parameter
    bias: Parameter | None

    def _create(self, weight: Tensor, bias: bool) -> None:
        self.weight = Parameter(weight)
        self.bias = Parameter(hs.empty(weight.shape[0], dtype=weight.dtype, device=weight.device)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(inputs per output), as in PyTorch."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)


class Linear(_Weighted):
    @keywords
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: DType | None = None
    ) -> None:
        self.in_features = count(self, "in_features", in_features)
        self.out_features = count(self, "out_features", out_features)
        self._create(hs.empty(self.out_features, self.in_features, dtype=dtype, device=device), bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self._show('in_features', 'out_features')}, bias={self.bias is not None}"


class Conv2d(_Weighted):
    """The weight has PyTorch's shape, and is channels-last in memory."""

    @keywords
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2,
        stride: Size2 = 1,
        padding: Size2 | str = 0,
        dilation: Size2 = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_channels = count(self, "in_channels", in_channels)
        self.out_channels = count(self, "out_channels", out_channels)
        self.kernel_size = _pair(self, "kernel_size", kernel_size)
        self.stride = _pair(self, "stride", stride)
        self.padding = padding if isinstance(padding, str) else _pair(self, "padding", padding, least=0)
        self.dilation = _pair(self, "dilation", dilation)
        self.groups = count(self, "groups", groups)
        self.padding_mode = padding_mode
        option("Conv2d", "padding_mode", padding_mode, ("zeros",))
        if isinstance(padding, str):
            option("Conv2d", "padding", padding, ("same", "valid"))
        if padding == "same" and self.stride != (1, 1):
            raise ValueError(f"Conv2d: got stride={stride}, expected 1 with padding='same'")
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"Conv2d: got {in_channels} input and {out_channels} output channels, "
                f"expected multiples of groups={groups}"
            )
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        self._create(hs.empty(shape, dtype=dtype, device=device).contiguous(memory_format=hs.channels_last), bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        usual = {"padding": (0, 0), "dilation": (1, 1), "groups": 1}
        shown = self._show("kernel_size", "stride", *(name for name in usual if getattr(self, name) != usual[name]))
        return f"{self.in_channels}, {self.out_channels}, {shown}{', bias=False' if self.bias is None else ''}"
