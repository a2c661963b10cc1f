"""Layers that change an image's size or the arrangement of its pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from hangsafe._base.checks import keywords
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import functional as F
from hangsafe.nn.module import Module
from hangsafe.nn.stateless import Stateless

_MAX_POOL = ("kernel_size", "stride", "padding", "dilation", "return_indices")


class _Pool(Stateless):
    kernel_size: Any
    stride: Any

    def _keep(self, name: str, value: Any) -> None:
        super()._keep(name, self.kernel_size if name == "stride" and value is None else value)


class MaxPool1d(_Pool, calls=F.max_pool1d, order=_MAX_POOL): ...


class MaxPool2d(_Pool, calls=F.max_pool2d, order=_MAX_POOL): ...


class MaxPool3d(_Pool, calls=F.max_pool3d, order=_MAX_POOL): ...


class AvgPool1d(_Pool, calls=F.avg_pool1d): ...


class AvgPool2d(_Pool, calls=F.avg_pool2d): ...


class AvgPool3d(_Pool, calls=F.avg_pool3d): ...


class AdaptiveMaxPool1d(Stateless, calls=F.adaptive_max_pool1d): ...


class AdaptiveMaxPool2d(Stateless, calls=F.adaptive_max_pool2d): ...


class AdaptiveMaxPool3d(Stateless, calls=F.adaptive_max_pool3d): ...


class AdaptiveAvgPool1d(Stateless, calls=F.adaptive_avg_pool1d): ...


class AdaptiveAvgPool2d(Stateless, calls=F.adaptive_avg_pool2d): ...


class AdaptiveAvgPool3d(Stateless, calls=F.adaptive_avg_pool3d): ...


class LPPool2d(Stateless, calls=F.lp_pool2d): ...


class MaxUnpool2d(_Pool, calls=F.max_unpool2d, inputs=2): ...


class Upsample(Stateless, calls=F.interpolate): ...


class PixelShuffle(Stateless, calls=F.pixel_shuffle): ...


class PixelUnshuffle(Stateless, calls=F.pixel_unshuffle): ...


class ChannelShuffle(Stateless, calls=F.channel_shuffle): ...


class Unfold(Stateless, calls=F.unfold): ...


class Fold(Stateless, calls=F.fold): ...


class UpsamplingNearest2d(Upsample):
    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)


class _Pad(Module):
    _mode: ClassVar[str]
    _rank: ClassVar[int]
    value = 0.0

    @keywords
    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * (2 * self._rank)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPad(_Pad):
    _mode = "constant"

    @keywords
    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value


class ConstantPad1d(_ConstantPad):
    _rank = 1


class ConstantPad2d(_ConstantPad):
    _rank = 2


class ConstantPad3d(_ConstantPad):
    _rank = 3


class ZeroPad1d(ConstantPad1d):
    __init__ = _Pad.__init__


class ZeroPad2d(ConstantPad2d):
    __init__ = _Pad.__init__


class ReflectionPad1d(_Pad):
    _mode, _rank = "reflect", 1


class ReflectionPad2d(_Pad):
    _mode, _rank = "reflect", 2


class ReplicationPad1d(_Pad):
    _mode, _rank = "replicate", 1


class ReplicationPad2d(_Pad):
    _mode, _rank = "replicate", 2


class ReplicationPad3d(_Pad):
    _mode, _rank = "replicate", 3


class CircularPad1d(_Pad):
    _mode, _rank = "circular", 1


class CircularPad2d(_Pad):
    _mode, _rank = "circular", 2


class ZeroPad3d(ConstantPad3d):
    __init__ = _Pad.__init__


class ReflectionPad3d(_Pad):
    _mode, _rank = "reflect", 3


class CircularPad3d(_Pad):
    _mode, _rank = "circular", 3
