"""Batch normalisation."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, ClassVar

import hangsafe as hs
from hangsafe._base.checks import keywords
from hangsafe._device.dtypes import DType, int64
from hangsafe._tensor.ops.norm import Sharing, normalize_batch
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import init
from hangsafe.nn.layers import count
from hangsafe.nn.module import Module
from hangsafe.nn.parameter import Parameter


class _BatchNorm(Module):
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
    ) -> None:
        self.num_features = count(self, "num_features", num_features)
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats

        def per_channel() -> Tensor:
            return hs.empty(self.num_features, dtype=dtype, device=device)

        self.weight = Parameter(per_channel()) if affine else None
        self.bias = Parameter(per_channel()) if affine else None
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

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and input.ndim not in self._ranks:
            raise ValueError(f"{type(self).__name__}: got shape {input.shape}, expected {self._axes}")
        mean, var, batches = self.running_mean, self.running_var, self.num_batches_tracked
        if self.training and not self.track_running_stats:
            mean = var = batches = None
        from_batch = self.training or mean is None
        return normalize_batch(
            input, mean, var, self.weight, self.bias, from_batch, self.momentum, self.eps, batches, self._sharing()
        )

    def _sharing(self) -> Sharing | None:
        return None

    def _writes_buffers_in_replicas(self) -> bool:
        return self.training

    def extra_repr(self) -> str:
        return f"{self.num_features}, {self._show('eps', 'momentum', 'affine', 'track_running_stats')}"


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)
    _axes = "(N, C) or (N, C, L)"


class BatchNorm2d(_BatchNorm):
    """An add and a ReLU that follow it are fused with it."""

    _ranks = (4,)
    _axes = "(N, C, H, W)"
