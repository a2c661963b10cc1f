"""ResNet-50 v1.5 in Flax, in float16 with float32 weights. Its loss scale is fixed, which saves it a little work."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from workloads import SGD, WORKLOADS, random_batch

LOSS_SCALE = 128.0


class ResNet50(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: Any) -> Any:
        def layer(x: Any, width: int, size: int, stride: int = 1) -> Any:
            x = nn.Conv(width, (size, size), stride, size // 2, use_bias=False, dtype=jnp.float16)(x)
            return nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=jnp.float16)(x)

        x = nn.max_pool(nn.relu(layer(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                width, stride = 64 << stage, 2 if stage and not block else 1
                y = layer(nn.relu(layer(nn.relu(layer(x, width, 1)), width, 3, stride)), 4 * width, 1)
                x = nn.relu(y + (x if block else layer(x, 4 * width, 1, stride)))
        return nn.Dense(self.classes, dtype=jnp.float16)(x.mean((1, 2)))


def training(name: str) -> tuple[Callable[[], Any], Callable[[], object], Callable[[], int]]:
    model = ResNet50(WORKLOADS[name].classes)
    images, labels = map(jnp.asarray, random_batch(name))
    variables = jax.jit(model.init)(jax.random.key(0), images)
    optimizer = optax.chain(optax.add_decayed_weights(SGD["weight_decay"]), optax.sgd(SGD["lr"], SGD["momentum"]))
    state = [variables["params"], variables["batch_stats"], jax.jit(optimizer.init)(variables["params"])]

    @partial(jax.jit, donate_argnums=0)
    def advance(state: list[Any], images: Any, labels: Any) -> tuple[list[Any], Any]:
        weights, statistics, momenta = state

        def scaled_loss(weights: Any) -> tuple[Any, Any]:
            logits, changed = model.apply({"params": weights, "batch_stats": statistics}, images, mutable="batch_stats")
            losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
            return losses.mean() * LOSS_SCALE, changed["batch_stats"]

        (loss, changed), gradients = jax.value_and_grad(scaled_loss, has_aux=True)(weights)
        updates, momenta = optimizer.update(jax.tree.map(lambda g: g / LOSS_SCALE, gradients), momenta, weights)
        return [optax.apply_updates(weights, updates), changed, momenta], loss / LOSS_SCALE

    def step() -> Any:
        state[:], loss = advance(state, images, labels)
        return loss

    return step, lambda: jax.block_until_ready(state), lambda: jax.devices()[0].memory_stats()["peak_bytes_in_use"]
