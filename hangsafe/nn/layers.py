"""Layers that have weights, and those that only reshape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any, ClassVar

import hangsafe as hs
from hangsafe._base.checks import keywords, option
from hangsafe._device.dtypes import DType
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import functional as F
from hangsafe.nn import init
from hangsafe.nn.module import Module
from hangsafe.nn.parameter import Parameter

Sizes = int | Sequence[int]


def count(layer: Module, name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{type(layer).__name__}: got {name}={value!r}, expected an integer")
    if int(value) < least:
        raise ValueError(f"{type(layer).__name__}: got {name}={value}, expected {least} or more")
    return int(value)


def _per_axis(layer: Module, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Iterable) else (value,)
    if len(values) not in (1, rank):
        raise ValueError(
            f"{type(layer).__name__}: got {name}={value!r}, expected one integer, or one for each of {rank} dimensions"
        )
    return tuple(count(layer, name, each, least) for each in values) * (rank // len(values))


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


class Unflatten(Module):
    @keywords
    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim = dim
        self.unflattened_size = unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return self._show("dim", "unflattened_size")


class Embedding(Module):
    @keywords
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.num_embeddings = count(self, "num_embeddings", num_embeddings, 0)
        self.embedding_dim = count(self, "embedding_dim", embedding_dim, 0)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"Embedding: got padding_idx={padding_idx}, expected one of the {num_embeddings} rows")
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = (
            max_norm,
            norm_type,
            scale_grad_by_freq,
            sparse,
        )
        shape = self.num_embeddings, self.embedding_dim
        self.weight = Parameter(
            hs.empty(shape, dtype=dtype, device=device) if _weight is None else _weight, not _freeze
        )
        if _weight is None:
            self.reset_parameters()
        elif _weight.shape != shape:
            raise ValueError(f"Embedding: got a weight of shape {_weight.shape}, expected {shape}")

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *args: Any, **kwargs: Any) -> Embedding:
        kwargs |= {"_weight": embeddings, "_freeze": freeze}
        return cls(len(embeddings), embeddings.shape[-1], *args, **kwargs)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return F.embedding(input, self.weight, *options)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"


class PReLU(Module):
    @keywords
    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: DType | None = None
    ) -> None:
        self.num_parameters = count(self, "num_parameters", num_parameters)
        self.weight = Parameter(hs.full((num_parameters,), float(init), dtype=dtype, device=device))

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)


class _Weighted(Module):
    weight: Parameter
    bias: Parameter | None

    def _create(self, weight: Tensor, bias: bool, outputs: int) -> None:
        self.weight = Parameter(weight)
        self.bias = Parameter(hs.empty(outputs, dtype=weight.dtype, device=weight.device)) if bias else None
        self.reset_parameters()

    def _fan_in(self) -> int:
        return math.prod(self.weight.shape[1:])

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(inputs per output), as in PyTorch."""
        bound = 1 / math.sqrt(self._fan_in())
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
        self._create(hs.empty(self.out_features, self.in_features, dtype=dtype, device=device), bias, self.out_features)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self._show('in_features', 'out_features')}, bias={self.bias is not None}"


class Bilinear(_Weighted):
    @keywords
    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self._create(hs.empty(out_features, in1_features, in2_features, dtype=dtype, device=device), bias, out_features)

    def _fan_in(self) -> int:
        return self.in1_features

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)


class _ConvNd(_Weighted):
    _rank: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]
    transposed = False

    @keywords
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        name, rank = type(self).__name__, self._rank
        self.in_channels = count(self, "in_channels", in_channels)
        self.out_channels = count(self, "out_channels", out_channels)
        self.kernel_size = _per_axis(self, "kernel_size", kernel_size, rank)
        self.stride = _per_axis(self, "stride", stride, rank)
        self.padding = padding if isinstance(padding, str) else _per_axis(self, "padding", padding, rank, least=0)
        self.output_padding = (0,) * rank
        self.dilation = _per_axis(self, "dilation", dilation, rank)
        self.groups = count(self, "groups", groups)
        self.padding_mode = padding_mode
        option(name, "padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        if isinstance(padding, str):
            option(name, "padding", padding, ("same", "valid"))
        if padding == "same" and max(self.stride) > 1:
            raise ValueError(f"{name}: got stride={stride}, expected 1 with padding='same'")
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: got {in_channels} input and {out_channels} output channels, "
                f"expected multiples of groups={groups}"
            )
        outer, inner = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        weight = hs.empty(outer, inner // groups, *self.kernel_size, dtype=dtype, device=device)
        self._create(weight.contiguous(hs.channels_last) if rank == 2 else weight, bias, self.out_channels)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            reaches = [
                gap * (size - 1) * (padding == "same")
                for gap, size in zip(self.dilation, self.kernel_size, strict=True)
            ]
            totals = reaches if isinstance(padding, str) else [2 * margin for margin in padding]
            margins = [margin for total in reversed(totals) for margin in (total // 2, total - total // 2)]
            input, padding = F.pad(input, margins, self.padding_mode), 0
        return type(self)._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        usual = {"padding": (0,) * self._rank, "dilation": (1,) * self._rank, "groups": 1, "padding_mode": "zeros"}
        shown = self._show("kernel_size", "stride", *(name for name in usual if getattr(self, name) != usual[name]))
        return f"{self.in_channels}, {self.out_channels}, {shown}{', bias=False' if self.bias is None else ''}"


class Conv1d(_ConvNd):
    _rank, _function = 1, F.conv1d


class Conv2d(_ConvNd):
    """The weight has PyTorch's shape, and is channels-last in memory."""

    _rank, _function = 2, F.conv2d


class Conv3d(_ConvNd):
    _rank, _function = 3, F.conv3d


class _ConvTransposeNd(_ConvNd):
    transposed = True

    @keywords
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        option(type(self).__name__, "padding_mode", padding_mode, ("zeros",))
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, "zeros", device, dtype
        )
        self.output_padding = _per_axis(self, "output_padding", output_padding, self._rank, least=0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra: Any = self.output_padding
        if output_size is not None:
            ends = output_size[-self._rank :], input.shape[-self._rank :]
            axes: Any = zip(*ends, self.stride, self.padding, self.dilation, self.kernel_size, strict=True)
            extra = [
                out - (n - 1) * step + 2 * margin - gap * (size - 1) - 1 for out, n, step, margin, gap, size in axes
            ]
        options = self.stride, self.padding, extra, self.groups, self.dilation
        return type(self)._function(input, self.weight, self.bias, *options)


class ConvTranspose1d(_ConvTransposeNd):
    _rank, _function = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTransposeNd):
    _rank, _function = 2, F.conv_transpose2d


class ConvTranspose3d(_ConvTransposeNd):
    _rank, _function = 3, F.conv_transpose3d
