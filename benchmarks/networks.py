"""Networks as people write them in PyTorch. For hangsafe, workloads.py changes the import lines and nothing else."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width, heads, causal, approximate):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(approximate), nn.Linear(4 * width, width))

    def forward(self, x):
        batch, length, width = x.shape
        parts = self.qkv(self.norm1(x)).split(width, 2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.norm2(x))


class GPT2(nn.Module):
    def __init__(self, num_classes, layers=12, width=768, heads=12, context=1024):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(num_classes, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*[Block(width, heads, True, "tanh") for _ in range(layers)])
        self.norm = nn.LayerNorm(width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return F.linear(self.norm(self.blocks(x)), self.tokens.weight).flatten(0, 1)


class ViT(nn.Module):
    def __init__(self, num_classes, layers=12, width=768, heads=12, size=224, patch=16):
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, patch)
        self.first = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(1, (size // patch) ** 2 + 1, width) * 0.02)
        self.blocks = nn.Sequential(*[Block(width, heads, False, "none") for _ in range(layers)])
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, num_classes)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.first.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat([-second, first], -1) * sin).type_as(x)


class LlamaBlock(nn.Module):
    def __init__(self, width, hidden, head, shared):
        super().__init__()
        self.head = head
        self.norm1, self.norm2 = RMSNorm(width), RMSNorm(width)
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // shared, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, cos, sin):
        batch, length, width = x.shape
        y = self.norm1(x)
        q, k, v = (layer(y).view(batch, length, -1, self.head).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        y = self.norm2(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, num_classes, layers=12, width=1280, hidden=3584, head=128, shared=2, context=1024):
        super().__init__()
        self.tokens = nn.Embedding(num_classes, width)
        self.blocks = nn.ModuleList(LlamaBlock(width, hidden, head, shared) for _ in range(layers))
        self.norm, self.head = RMSNorm(width), nn.Linear(width, num_classes, bias=False)
        angles = torch.outer(torch.arange(context).float(), 10000 ** (-torch.arange(0, head, 2).float() / head))
        self.register_buffer("cos", angles.cos().repeat(1, 2))
        self.register_buffer("sin", angles.sin().repeat(1, 2))

    def forward(self, tokens):
        x = self.tokens(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(self.norm(x)).flatten(0, 1)


def conv_norm(inputs, outputs, size, stride=1, groups=1, activation=None):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *([activation(inplace=True)] if activation else []))


class MobileBlock(nn.Module):
    def __init__(self, inputs, outputs, expansion, size, stride):
        super().__init__()
        wide, squeezed = inputs * expansion, inputs // 4
        self.has_skip = stride == 1 and inputs == outputs
        self.expand = conv_norm(inputs, wide, 1, activation=nn.SiLU) if expansion > 1 else nn.Identity()
        self.depthwise = conv_norm(wide, wide, size, stride, wide, nn.SiLU)
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, squeezed, 1), nn.SiLU(), nn.Conv2d(squeezed, wide, 1), nn.Sigmoid()
        )
        self.project = conv_norm(wide, outputs, 1)

    def forward(self, x):
        y = self.depthwise(self.expand(x))
        y = self.project(y * self.excite(y))
        return x + y if self.has_skip else y


class EfficientNet(nn.Sequential):
    """B0. A stage is its expansion, kernel size, stride, channels and blocks."""

    STAGES = (
        *((1, 3, 1, 16, 1), (6, 3, 2, 24, 2), (6, 5, 2, 40, 2), (6, 3, 2, 80, 3)),
        *((6, 5, 1, 112, 3), (6, 5, 2, 192, 4), (6, 3, 1, 320, 1)),
    )

    def __init__(self, num_classes):
        layers, inputs = [conv_norm(3, 32, 3, 2, activation=nn.SiLU)], 32
        for expansion, size, stride, outputs, blocks in self.STAGES:
            for block in range(blocks):
                layers.append(MobileBlock(inputs, outputs, expansion, size, 1 if block else stride))
                inputs = outputs
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1280, num_classes)
        super().__init__(*layers, conv_norm(inputs, 1280, 1, activation=nn.SiLU), *head)


def double_conv(inputs, outputs):
    return nn.Sequential(*[conv_norm(given, outputs, 3, activation=nn.ReLU) for given in (inputs, outputs)])


class UNet(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.down = nn.ModuleList(double_conv(*pair) for pair in ((3, 64), (64, 128), (128, 256), (256, 512)))
        self.up = nn.ModuleList(double_conv(3 * width, width) for width in (256, 128, 64))
        self.head = nn.Conv2d(64, num_classes, 1)

    def forward(self, x):
        skips = []
        for stage in self.down:
            x = stage(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for stage, skip in zip(self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([skip, F.interpolate(x, scale_factor=2.0)], 1))
        return self.head(x)
