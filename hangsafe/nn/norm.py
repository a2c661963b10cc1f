"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, ClassVar

import hangsafe as hs
from hangsafe._base.checks import keywords
from hangsafe._device.dtypes import DType, int64
from hangsafe._tensor.ops import arguments
from hangsafe._tensor.ops.norm import Sharing, normalize_batch
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import functional as F
from hangsafe.nn import init
from hangsafe.nn.layers import count
from hangsafe.nn.module import Module
from hangsafe.nn.parameter import Parameter
from hangsafe.nn.stateless import Stateless


class _NormBase(Module):
    _ranks: ClassVar[Container[int]]
    _axes: ClassVar[str]

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    @keywords
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = count(self, "num_features", num_features)
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats

        def per_channel() -> Tensor:
            return hs.empty(self.num_features, dtype=dtype, device=device)

        self.weight = Parameter(per_channel()) if affine else None
        self.bias = Parameter(per_channel()) if affine and bias else None
        self.register_buffer("running_mean", per_channel() if track_running_stats else None)
        self.register_buffer("running_var", per_channel() if track_running_stats else None)
        batches = hs.empty((), dtype=int64, device=device) if track_running_stats else None
        self.register_buffer("num_batches_tracked", batches)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                init.constant_(buffer, value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, value)

    def _check_input_dim(self, input: Tensor) -> None:
        if isinstance(input, Tensor) and input.ndim not in self._ranks:
            raise ValueError(f"{type(self).__name__}: got shape {input.shape}, expected {self._axes}")

    def _writes_buffers_in_replicas(self) -> bool:
        return self.training

    def extra_repr(self) -> str:
        return f"{self.num_features}, {self._show('eps', 'momentum', 'affine', 'track_running_stats')}"


class _BatchNorm(_NormBase):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, var, batches = self.running_mean, self.running_var, self.num_batches_tracked
        if self.training and not self.track_running_stats:
            mean = var = batches = None
        from_batch = self.training or mean is None
        return normalize_batch(
            input, mean, var, self.weight, self.bias, from_batch, self.momentum, self.eps, batches, self._sharing()
        )

    def _sharing(self) -> Sharing | None:
        return None


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)
    _axes = "(N, C) or (N, C, L)"


class BatchNorm2d(_BatchNorm):
    """An add and a ReLU that follow it are fused with it."""

    _ranks = (4,)
    _axes = "(N, C, H, W)"


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)
    _axes = "(N, C, D, H, W)"


class _InstanceNorm(_NormBase):
    @keywords
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if input.ndim + 1 in self._ranks:
            return _InstanceNorm.forward(self, input.unsqueeze(0)).squeeze(0)
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        return F.instance_norm(
            input, *tensors, self.training or not self.track_running_stats, self.momentum or 0.0, self.eps
        )


class InstanceNorm1d(_InstanceNorm):
    _ranks = (2, 3)
    _axes = "(N, C, L) or (C, L)"


class InstanceNorm2d(_InstanceNorm):
    _ranks = (3, 4)
    _axes = "(N, C, H, W) or (C, H, W)"


class InstanceNorm3d(_InstanceNorm):
    _ranks = (4, 5)
    _axes = "(N, C, D, H, W) or (C, D, H, W)"


class _Affine(Module):
    def _create(self, shape: Sequence[int], device: Any, dtype: DType | None, **wanted: bool) -> None:
        for name, is_wanted in wanted.items():
            self.register_parameter(name, Parameter(hs.empty(shape, dtype=dtype, device=device)) if is_wanted else None)
        _Affine.reset_parameters(self)

    def reset_parameters(self) -> None:
        for name, value in (("weight", 1), ("bias", 0)):
            if (parameter := getattr(self, name, None)) is not None:
                init.constant_(parameter, value)


class LayerNorm(_Affine):
    weight: Parameter | None
    bias: Parameter | None

    @keywords
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape = arguments.sizes("LayerNorm", normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self._create(self.normalized_shape, device, dtype, weight=elementwise_affine, bias=elementwise_affine and bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {self._show('eps', 'elementwise_affine')}"


class RMSNorm(_Affine):
    weight: Parameter | None

    @keywords
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape = arguments.sizes("RMSNorm", normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self._create(self.normalized_shape, device, dtype, weight=elementwise_affine)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {self._show('eps', 'elementwise_affine')}"


class GroupNorm(_Affine):
    weight: Parameter | None
    bias: Parameter | None

    @keywords
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups = count(self, "num_groups", num_groups)
        self.num_channels = count(self, "num_channels", num_channels)
        if num_channels % num_groups:
            raise ValueError(f"GroupNorm: got {num_channels} channels, expected a multiple of num_groups={num_groups}")
        self.eps = eps
        self.affine = affine
        self._create((num_channels,), device, dtype, weight=affine, bias=affine and bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, {self._show('eps', 'affine')}"


class LocalResponseNorm(Stateless, calls=F.local_response_norm): ...
