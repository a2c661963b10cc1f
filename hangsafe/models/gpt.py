"""GPT-2, with the parameter names and shapes of its Hugging Face checkpoints."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import hangsafe as hs
from hangsafe import nn
from hangsafe._base.checks import keywords
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import functional as F

Past = list[Tensor]  # a block's keys and values for the tokens so far; empty before the first
_NOT_WEIGHTS = ("lm_head.weight", ".attn.bias", ".attn.masked_bias")  # a copy of the embedding, and the causal mask


class _Projection(nn.Module):
    """A linear layer whose weight is (inputs, outputs)."""

    def __init__(self, inputs: int, outputs: int, std: float = 0.02) -> None:
        self.weight = nn.Parameter(hs.randn(inputs, outputs) * std)
        self.bias = nn.Parameter(hs.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.t(), self.bias)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, layers: int, dropout: float, eps: float) -> None:
        self.heads, self.dropout = heads, dropout
        std = 0.02 / math.sqrt(2 * layers)  # so that the sum of all the blocks' outputs does not grow with depth
        self.ln_1 = nn.LayerNorm(width, eps)
        self.attn = nn.ModuleDict({"c_attn": _Projection(width, 3 * width), "c_proj": _Projection(width, width, std)})
        self.ln_2 = nn.LayerNorm(width, eps)
        self.mlp = nn.ModuleDict({"c_fc": _Projection(width, 4 * width), "c_proj": _Projection(4 * width, width, std)})

    def forward(self, x: Tensor, past: Past | None) -> Tensor:
        p = self.dropout if self.training else 0.0
        q, k, v = self.attn["c_attn"](self.ln_1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if past:
            k, v = hs.cat([past[0], k], 2), hs.cat([past[1], v], 2)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=not past)
        if past is not None:
            past[:] = k, v
        x = x + F.dropout(self.attn["c_proj"](mixed.transpose(1, 2).flatten(2)), p)
        return x + F.dropout(self.mlp["c_proj"](F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")), p)


class GPT2(nn.Module):
    """Maps tokens of shape (batch, length) to the logits of each one's successor. The defaults are the 124M model's."""

    @keywords
    def __init__(
        self,
        layers: int = 12,
        heads: int = 12,
        width: int = 768,
        vocabulary: int = 50257,
        context: int = 1024,
        dropout: float = 0.0,
        eps: float = 1e-5,
    ) -> None:
        if width % heads:
            raise ValueError(f"GPT2: got width={width}, expected a multiple of heads={heads}")
        self.context, self.dropout = context, dropout
        self.transformer: Any = nn.ModuleDict(
            {
                "wte": nn.Embedding.from_pretrained(hs.randn(vocabulary, width) * 0.02, freeze=False),
                "wpe": nn.Embedding.from_pretrained(hs.randn(context, width) * 0.02, freeze=False),
                "h": nn.ModuleList(_Block(width, heads, layers, dropout, eps) for _ in range(layers)),
                "ln_f": nn.LayerNorm(width, eps),
            }
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self._logits(self._features(tokens, [None] * len(self.transformer.h), 0))

    def _features(self, tokens: Tensor, pasts: Any, start: int) -> Tensor:
        if tokens.ndim != 2 or not 0 < tokens.shape[1] <= self.context:
            raise ValueError(f"GPT2: got tokens of shape {tokens.shape}, expected (batch, 1 to {self.context})")
        x = self.transformer.wte(tokens) + self.transformer.wpe.weight[start : start + tokens.shape[1]]
        x = F.dropout(x, self.dropout, self.training)
        for block, past in zip(self.transformer.h, pasts, strict=True):
            x = block(x, past)
        return x

    def _logits(self, features: Tensor) -> Tensor:
        return F.linear(self.transformer.ln_f(features), self.transformer.wte.weight)

    @keywords
    def generate(self, tokens: Tensor, count: int, temperature: float = 1.0, top_k: int | None = None) -> Tensor:
        """`tokens`, followed by `count` more. A temperature of 0 takes the likeliest each time."""
        if not temperature >= 0 or (top_k is not None and top_k < 1):
            raise ValueError(f"generate: got temperature={temperature} and top_k={top_k}, expected at least 0 and 1")
        with hs.no_grad():
            for step in range(count):
                length = tokens.shape[-1]
                if step == 0 or length > self.context:  # every position has moved, so nothing can be reused
                    pasts: list[Past] = [[] for _ in self.transformer.h]
                    features = self._features(tokens[..., -self.context :], pasts, 0)
                else:
                    features = self._features(tokens[:, -1:], pasts, length - 1)
                logits = self._logits(features[:, -1]).float()
                best, choices = logits.topk(min(top_k or logits.shape[1], logits.shape[1]) if temperature else 1)
                chosen = choices.gather(1, (best / (temperature or 1)).softmax(1).multinomial(1))
                tokens = hs.cat([tokens, chosen], 1)
        return tokens

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Also takes the checkpoints that lack the prefix "transformer.", or that hold more than the weights."""
        weights = {
            "transformer." + key.removeprefix("transformer."): value
            for key, value in state_dict.items()
            if not key.endswith(_NOT_WEIGHTS)
        }
        return super().load_state_dict(weights, strict, assign)
