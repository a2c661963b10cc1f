"""The pyramid scene parsing network (Zhao et al., 2017)."""

from __future__ import annotations

import hangsafe as hs
from hangsafe import nn
from hangsafe._base.checks import keywords
from hangsafe._tensor.tensor import Tensor
from hangsafe.models.resnet import Bottleneck, check_sizes, conv1x1, conv3x3, initialize, stage
from hangsafe.nn import functional as F

_BINS = (1, 2, 3, 6)


def _resized(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, size=like.shape[2:], mode="bilinear", align_corners=False)


class PyramidPooling(nn.Module):
    """Doubles the channels, with averages over grids of several sizes."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        width = channels // len(_BINS)
        self.levels = nn.ModuleList(
            nn.Sequential(
                nn.AdaptiveAvgPool2d(bins), conv1x1(channels, width), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
            )
            for bins in _BINS
        )

    def forward(self, x: Tensor) -> Tensor:
        return hs.cat([x, *[_resized(level(x), x) for level in self.levels]], 1)


def _head(inputs: int, width: int, num_classes: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        conv3x3(inputs, width),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        nn.Dropout2d(dropout),
        nn.Conv2d(width, num_classes, 1),
    )


class PSPNet(nn.Module):
    """The backbone has ResNet-50's parameter names, so that a classifier's weights load with `strict=False`."""

    def __init__(self, num_classes: int, in_channels: int, dropout: float, zero_init_residual: bool) -> None:
        super().__init__()
        check_sizes(num_classes=num_classes, in_channels=in_channels)
        self.conv1 = nn.Conv2d(in_channels, 64, 7, 2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, padding=1)
        self.layer1 = stage(Bottleneck, 64, 64, 3)
        self.layer2 = stage(Bottleneck, 256, 128, 4, stride=2)
        self.layer3 = stage(Bottleneck, 512, 256, 6, dilation=2)
        self.layer4 = stage(Bottleneck, 1024, 512, 3, dilation=4)
        self.pyramid = PyramidPooling(2048)
        self.head = _head(4096, 512, num_classes, dropout)
        self.aux_head = _head(1024, 256, num_classes, dropout)
        initialize(self, zero_init_residual)

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Logits at the images' size: (main, auxiliary) in training, and main alone in evaluation."""
        x = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        middle = self.layer3(self.layer2(self.layer1(x)))
        main = _resized(self.head(self.pyramid(self.layer4(middle))), images)
        if not self.training:
            return main
        return main, _resized(self.aux_head(middle), images)


@keywords
def pspnet(
    num_classes: int = 21, *, in_channels: int = 3, dropout: float = 0.1, zero_init_residual: bool = False
) -> PSPNet:
    return PSPNet(num_classes, in_channels, dropout, zero_init_residual)
