"""The models of `hangsafe.models` in PyTorch, with the same state dicts, for benchmarks and tests to compare with."""

import torch
from torch import nn
from torch.nn import functional as F


def conv(inputs, outputs, size, stride=1, dilation=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2 * dilation, dilation=dilation, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def projection(inputs, outputs, stride):
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride, dilation):
        super().__init__()
        self.conv1 = conv(inputs, outputs, 3, stride, dilation)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = conv(outputs, outputs, 3, 1, dilation)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = projection(inputs, outputs, stride)

    def forward(self, x):
        out = F.relu(self.bn1(self.conv1(x)), inplace=True)
        out = self.bn2(self.conv2(out))
        out += self.downsample(x)
        return F.relu(out, inplace=True)


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride, dilation):
        super().__init__()
        width = outputs // 4
        self.conv1 = conv(inputs, width, 1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = conv(width, width, 3, stride, dilation)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = conv(width, outputs, 1)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample = projection(inputs, outputs, stride)

    def forward(self, x):
        out = F.relu(self.bn1(self.conv1(x)), inplace=True)
        out = F.relu(self.bn2(self.conv2(out)), inplace=True)
        out = self.bn3(self.conv3(out))
        out += self.downsample(x)
        return F.relu(out, inplace=True)


class Backbone(nn.Module):
    """A stem, then a stage for each (channels, blocks, stride, dilation)."""

    def __init__(self, block, stages, in_channels, small=False):
        super().__init__()
        inputs = 16 if small else 64
        self.conv1 = conv(in_channels, inputs, 3) if small else conv(in_channels, inputs, 7, 2)
        self.bn1 = nn.BatchNorm2d(inputs)
        self.maxpool = nn.Identity() if small else nn.MaxPool2d(3, 2, padding=1)
        for number, (outputs, depth, stride, dilation) in enumerate(stages, start=1):
            blocks = [block(inputs, outputs, stride, dilation)]
            blocks += [block(outputs, outputs, 1, dilation) for _ in range(depth - 1)]
            self.add_module(f"layer{number}", nn.Sequential(*blocks))
            inputs = outputs

    def first_three_stages(self, x):
        x = self.maxpool(F.relu(self.bn1(self.conv1(x)), inplace=True))
        return self.layer3(self.layer2(self.layer1(x)))


class ResNet(Backbone):
    def __init__(self, block, stages, num_classes, in_channels, small=False):
        super().__init__(block, stages, in_channels, small)
        if small:
            self.layer4 = nn.Identity()
        self.fc = nn.Linear(stages[-1][0], num_classes)

    def forward(self, x):
        x = self.layer4(self.first_three_stages(x))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def resized(x, like):
    return F.interpolate(x, size=like.shape[2:], mode="bilinear", align_corners=False)


class PyramidPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(bins), conv(2048, 512, 1), nn.BatchNorm2d(512), nn.ReLU(inplace=True))
            for bins in (1, 2, 3, 6)
        )

    def forward(self, x):
        return torch.cat([x, *[resized(level(x), x) for level in self.levels]], 1)


def head(inputs, width, num_classes, dropout):
    return nn.Sequential(
        conv(inputs, width, 3),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        nn.Dropout2d(dropout),
        nn.Conv2d(width, num_classes, 1),
    )


class PSPNet(Backbone):
    def __init__(self, num_classes, in_channels, dropout):
        super().__init__(Bottleneck, [(256, 3, 1, 1), (512, 4, 2, 1), (1024, 6, 1, 2), (2048, 3, 1, 4)], in_channels)
        self.pyramid = PyramidPooling()
        self.head = head(4096, 512, num_classes, dropout)
        self.aux_head = head(1024, 256, num_classes, dropout)

    def forward(self, images):
        middle = self.first_three_stages(images)
        main = resized(self.head(self.pyramid(self.layer4(middle))), images)
        if not self.training:
            return main
        return main, resized(self.aux_head(middle), images)


def resnet18(num_classes=1000, *, in_channels=3):
    stages = [(64, 2, 1, 1), (128, 2, 2, 1), (256, 2, 2, 1), (512, 2, 2, 1)]
    return ResNet(BasicBlock, stages, num_classes, in_channels)


def resnet50(num_classes=1000, *, in_channels=3):
    stages = [(256, 3, 1, 1), (512, 4, 2, 1), (1024, 6, 2, 1), (2048, 3, 2, 1)]
    return ResNet(Bottleneck, stages, num_classes, in_channels)


def resnet110(num_classes=10, *, in_channels=3):
    stages = [(16, 18, 1, 1), (32, 18, 2, 1), (64, 18, 2, 1)]
    return ResNet(BasicBlock, stages, num_classes, in_channels, small=True)


def pspnet(num_classes=21, *, in_channels=3, dropout=0.1):
    return PSPNet(num_classes, in_channels, dropout)
