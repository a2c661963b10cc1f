"""Attention and embeddings."""

from __future__ import annotations

import math
from typing import Any

from hangsafe._device import compute, dtypes
from hangsafe._device.interface import Attention
from hangsafe._tensor import autocasting
from hangsafe._tensor.graph import result, tracks
from hangsafe._tensor.ops import activations, arguments, indexing
from hangsafe._tensor.ops.arithmetic import where
from hangsafe._tensor.ops.padding import pad
from hangsafe._tensor.ops.precision import widened
from hangsafe._tensor.ops.products import linear
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.ops.shapes import cat
from hangsafe._tensor.tensor import Tensor

_OP = "scaled_dot_product_attention"


@export("F")
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient."""
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise NotImplementedError(
            "embedding: max_norm, scale_grad_by_freq and sparse are not supported. Gradients are dense, and "
            "F.normalize limits the rows that were looked up."
        )
    if weight.ndim != 2:
        raise ValueError(f"embedding: got a weight of shape {weight.shape}, expected (rows, features)")
    rows = len(weight)
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(f"embedding: got padding_idx={padding_idx}, expected one of the {rows} rows")
    out = indexing.looked_up("embedding", weight, input)
    return out if padding_idx is None else where((input == padding_idx % rows).unsqueeze(-1), out.detach(), out)


def _as_bias(op: str, mask: Tensor, dtype: dtypes.DType, keeps: bool) -> Tensor:
    """What a mask adds to the scores. A bool mask lets through the positions where it equals `keeps`."""
    if mask.dtype is dtypes.bool_:
        return where(mask, *((0.0, -math.inf) if keeps else (-math.inf, 0.0))).to(dtype)
    if not mask.is_floating_point():
        raise TypeError(f"{op}: got a mask of {mask.dtype}, expected hangsafe.bool or a floating-point type")
    return mask


def _scores_shape(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[int, ...]:
    batches = [each.shape[:-2] for each in (query, key, value)]
    if grouped and all(batch and batch[-1] and batches[0][-1] % batch[-1] == 0 for batch in batches):
        batches = [batch[:-1] + batches[0][-1:] for batch in batches]
    batch = compute.broadcast(*batches)
    if (
        batch is None
        or min(query.ndim, key.ndim, value.ndim) < 2
        or key.shape[-2:] != (value.shape[-2], query.shape[-1])
    ):
        raise ValueError(
            f"{_OP}: got shapes {query.shape}, {key.shape} and {value.shape}, expected (..., L, E), (..., S, E) and "
            "(..., S, V). With enable_gqa=True, the heads of the keys and values may divide those of the queries."
        )
    return (*batch, query.shape[-2], key.shape[-2])


@export("F")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query whose keys are all masked gives zeros."""
    arrays = [arguments.floating(_OP, each._array) for each in (query, key, value)]
    arguments.same_device(_OP, arrays[0], *arrays[1:], None if attn_mask is None else attn_mask._array)
    dtype = autocasting.lowered(arrays[0])
    if any(autocasting.lowered(array) is not dtype for array in arrays):
        raise TypeError(f"{_OP}: got tensors of {query.dtype}, {key.dtype} and {value.dtype}, expected one type")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{_OP}: got dropout_p={dropout_p}, expected a probability from 0 to 1")
    shape = _scores_shape(query, key, value, enable_gqa)
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    inputs = query.to(dtype), key.to(dtype), value.to(dtype)
    if attn_mask is None or 0 in shape:
        return _attend(*inputs, None, Attention(float(scale), bool(is_causal), float(dropout_p)))
    if not compute.broadcasts_to(attn_mask.shape, shape):
        raise ValueError(f"{_OP}: got a mask of shape {attn_mask.shape}, expected one that broadcasts to {shape}")
    bias = _as_bias(_OP, attn_mask, dtype, keeps=True)
    if is_causal:
        bias = where(_earlier(query, key), bias, -math.inf)
    is_blind = (bias == -math.inf).all(-1, True)
    out = _attend(*inputs, bias.masked_fill(is_blind, 0), Attention(float(scale), False, float(dropout_p)))
    return out.masked_fill(is_blind, 0)


def _earlier(query: Tensor, key: Tensor) -> Tensor:
    return query.new_ones(query.shape[-2], key.shape[-2], dtype=dtypes.bool_).tril()


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, how: Attention) -> Tensor:
    inputs = query, key, value
    arrays = [each._array for each in inputs]
    backend, fused = arrays[0].backend, None
    if not tracks(bias):
        fused = backend.attention(arrays, None if bias is None else bias._array, how, any(map(tracks, inputs)))
    if fused is None:
        return _plain(query, key, value, bias, how)
    out, backward = fused
    return result(_OP, out, inputs, lambda grad, needs, backward, *read_again: backward(grad), (backward, *arrays, out))


def _plain(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, how: Attention) -> Tensor:
    with autocasting.autocast(query.device.type, enabled=False):
        return (_weights(widened(query), widened(key), bias, how) @ _per_head(widened(value), query)).to(query.dtype)


def _per_head(shared: Tensor, query: Tensor) -> Tensor:
    is_grouped = min(shared.ndim, query.ndim) > 2 and 1 < shared.shape[-3] < query.shape[-3]
    return shared.repeat_interleave(query.shape[-3] // shared.shape[-3], -3) if is_grouped else shared


def _weights(query: Tensor, key: Tensor, bias: Tensor | None, how: Attention) -> Tensor:
    scores = (query * how.scale) @ _per_head(key, query).transpose(-2, -1)
    if how.causal:
        scores = where(_earlier(query, key), scores, -math.inf)
    return activations.dropout((scores if bias is None else scores + bias.to(scores.dtype)).softmax(-1), how.dropout)


@export("F")
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    *,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes, on (L, N, E) or (L, E). `is_causal` promises that `attn_mask` is so."""
    op = "multi_head_attention"
    if (
        query.shape[-1:] != (embed_dim_to_check,)
        or query.ndim not in (2, 3)
        or key.shape[1:-1] != query.shape[1:-1]
        or value.shape[:-1] != key.shape[:-1]
    ):
        raise ValueError(
            f"{op}: got shapes {query.shape}, {key.shape} and {value.shape}, with the batch second, expected "
            f"(L, N, {embed_dim_to_check}), (S, N, ...) and (S, N, ...). Check batch_first."
        )
    if is_causal and attn_mask is None:
        raise ValueError(f"{op}: got is_causal=True, which only describes a mask, and no attn_mask")

    def by_batch(x: Tensor) -> Tensor:
        return x.transpose(0, 1) if x.ndim == 3 else x.unsqueeze(0)

    if query is key is value and in_proj_weight is not None and not use_separate_proj_weight:
        q, k, v = linear(by_batch(query), in_proj_weight, in_proj_bias).chunk(3, -1)
    else:
        separate: Any = q_proj_weight, k_proj_weight, v_proj_weight
        matrices = separate if use_separate_proj_weight or in_proj_weight is None else in_proj_weight.chunk(3)
        biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        q, k, v = map(linear, map(by_batch, (query, key, value)), matrices, biases)
    sizes = len(q), num_heads, q.shape[1], k.shape[1]
    extras = [(bias_k, bias_v)] if bias_k is not None and bias_v is not None else []
    for pair in extras + [(k.new_zeros(()), v.new_zeros(()))] * add_zero_attn:
        k, v = (
            cat([x, more.to(x.dtype).expand(len(x), 1, x.shape[2])], 1) for x, more in zip((k, v), pair, strict=True)
        )
    is_causal = is_causal and key_padding_mask is None and not need_weights
    bias = None if is_causal else _merged_masks(op, attn_mask, key_padding_mask, sizes, q.dtype)
    if bias is not None and k.shape[1] > sizes[3]:
        bias = pad(bias, (0, k.shape[1] - sizes[3]))

    q, k, v = (x.unflatten(2, (num_heads, -1)).transpose(1, 2) for x in (q, k, v))
    dropout, weights = dropout_p if training else 0.0, None
    if need_weights:
        weights = _weights(q, k, bias, Attention(q.shape[-1] ** -0.5, False, dropout))
        out, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
    else:
        out = scaled_dot_product_attention(q, k, v, bias, dropout, is_causal)
    out = linear(out.transpose(1, 2).flatten(2), out_proj_weight, out_proj_bias)
    return (out.transpose(0, 1), weights) if query.ndim == 3 else (out[0], None if weights is None else weights[0])


def _merged_masks(
    op: str, mask: Tensor | None, padding: Tensor | None, sizes: tuple[int, int, int, int], dtype: dtypes.DType
) -> Tensor | None:
    batch, heads, queries, keys = sizes
    bias = None
    if mask is not None:
        if mask.shape not in (valid := [(queries, keys), (batch * heads, queries, keys)]):
            raise ValueError(f"{op}: got an attn_mask of shape {mask.shape}, expected {valid[0]} or {valid[1]}")
        bias = _as_bias(op, mask.reshape(sizes) if mask.ndim == 3 else mask, dtype, keeps=False)
    if padding is not None:
        if (1, *padding.shape)[-2:] != (batch, keys) or padding.ndim > 2:
            raise ValueError(f"{op}: got a key_padding_mask of shape {padding.shape}, expected {(batch, keys)}")
        padding = _as_bias(op, padding.reshape(batch, 1, 1, keys), dtype, keeps=False)
        bias = padding if bias is None else bias + padding
    return bias
