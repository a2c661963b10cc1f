"""The Vision Transformer, with the parameter names of its Hugging Face checkpoints."""

from __future__ import annotations

from typing import Any

import hangsafe as hs
from hangsafe import nn
from hangsafe._base.checks import keywords
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import functional as F


def _named(**modules: nn.Module) -> Any:
    return nn.ModuleDict(modules)


class _Embeddings(nn.Module):
    def __init__(self, size: int, patch: int, channels: int, width: int) -> None:
        self.image_shape = channels, size, size
        self.cls_token = nn.Parameter(hs.randn(1, 1, width) * 0.02)
        self.position_embeddings = nn.Parameter(hs.randn(1, (size // patch) ** 2 + 1, width) * 0.02)
        self.patch_embeddings = _named(projection=nn.Conv2d(channels, width, patch, patch))

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self.image_shape:
            raise ValueError(f"ViT: got images of shape {images.shape}, expected a batch of {self.image_shape}")
        patches = self.patch_embeddings.projection(images).flatten(2).transpose(1, 2)
        return hs.cat([self.cls_token.expand(len(images), 1, -1), patches], 1) + self.position_embeddings


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, dropout: float, eps: float) -> None:
        self.heads = heads
        self.dropout = nn.Dropout(dropout)
        inputs = _named(**{name: nn.Linear(width, width) for name in ("query", "key", "value")})
        self.attention = _named(attention=inputs, output=_named(dense=nn.Linear(width, width)))
        self.intermediate = _named(dense=nn.Linear(width, hidden))
        self.output = _named(dense=nn.Linear(hidden, width))
        self.layernorm_before = nn.LayerNorm(width, eps)
        self.layernorm_after = nn.LayerNorm(width, eps)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.layernorm_before(x)
        inputs = [
            layer(normed).unflatten(2, (self.heads, -1)).transpose(1, 2) for layer in self.attention.attention.values()
        ]
        mixed = F.scaled_dot_product_attention(*inputs).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.attention.output.dense(mixed))
        return x + self.dropout(self.output.dense(F.gelu(self.intermediate.dense(self.layernorm_after(x)))))


class ViT(nn.Module):
    """Maps images to class logits. The defaults are ViT-B/16's."""

    @keywords
    def __init__(
        self,
        num_classes: int = 1000,
        layers: int = 12,
        heads: int = 12,
        width: int = 768,
        hidden: int = 3072,
        image_size: int = 224,
        patch_size: int = 16,
        in_channels: int = 3,
        dropout: float = 0.0,
        eps: float = 1e-12,
    ) -> None:
        if width % heads:
            raise ValueError(f"ViT: got width={width}, expected a multiple of heads={heads}")
        self.dropout = nn.Dropout(dropout)
        self.vit = _named(
            embeddings=_Embeddings(image_size, patch_size, in_channels, width),
            encoder=_named(layer=nn.Sequential(*[_Block(width, heads, hidden, dropout, eps) for _ in range(layers)])),
            layernorm=nn.LayerNorm(width, eps),
        )
        self.classifier = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.vit.encoder.layer(self.dropout(self.vit.embeddings(images)))
        return self.classifier(self.vit.layernorm(tokens[:, 0]))
