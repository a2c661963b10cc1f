"""Deferred ops, and the rules that fuse the ops which follow into them.

A deferred op is pure: it is launched when any thread needs its value or is about to overwrite an input, or never.
Fusing makes a longer op and leaves the shorter as it was, so an intermediate with a second reader launches its own.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from hangsafe import settings
from hangsafe.aliasing import launch_before_overwrite
from hangsafe.array import Array
from hangsafe.autograd.graph import Edge, Node, Rule, edges_of
from hangsafe.autograd.modes import state
from hangsafe.backends.interface import NormGradients, Skip, Window
from hangsafe.layout import Shape
from hangsafe.tensors import Tensor, deferred

# (what is deferred, the next op): what is deferred then. Each chain is one `batch_norm_apply`.
RULES = {
    ("batch_norm", "relu"): "batch_norm+relu",
    ("batch_norm", "add"): "batch_norm+add",
    ("batch_norm+add", "relu"): "batch_norm+add+relu",
}
# Chains that keep or reverse each channel's order, so that a max pool can pick first and leave less to compute.
_BEFORE_POOL = ("batch_norm", "batch_norm+relu")

# Between the two backward passes: turns this device's sums into those that the input's gradient needs, and says how
# many values per channel they cover (None for running statistics). Replicas that share statistics add theirs up here.
Combine = Callable[[NormGradients], tuple[NormGradients, int | None]]
_NO_EDGES: Sequence[Edge] = (None, None, None, None)


class Deferred:
    """A batch norm whose statistics are known, and what follows it. Edges are those of x, weight, bias and skip."""

    __slots__ = ("chain", "shape", "dtype", "backend", "edges", "inputs", "combine", "outcome", "lock", "__weakref__")

    def __init__(
        self, chain: str, x: Array, statistics: Array, skip: Skip | None, edges: Sequence[Edge], combine: Combine
    ) -> None:
        self.chain = chain
        self.shape = x.shape
        self.dtype = x.dtype
        self.backend = x.backend
        self.edges = edges
        self.inputs: tuple[Array, Array, Skip | None] | None = (x, statistics, skip)
        self.combine = combine
        self.outcome: tuple[Array, Node | None]
        self.lock = threading.Lock()
        launch_before_overwrite(x.storage, self)
        if skip is not None:
            launch_before_overwrite(skip.values.storage, self)

    def tensor(self) -> Tensor:
        return deferred(self, self.edges is not _NO_EDGES)

    def launch(self) -> tuple[Array, Node | None]:
        with self.lock:
            if self.inputs is not None:
                x, statistics, skip = self.inputs
                tracked = self.edges is not _NO_EDGES
                out, mask = self.backend.batch_norm_apply(x, statistics, skip, self.chain.endswith("relu"), tracked)
                self.outcome = out, self._node(self.chain, out, _backward, x, statistics, mask)
                self.inputs = None
            return self.outcome

    def _node(self, name: str, out: Array, rule: Rule, *saved: object) -> Node | None:
        if self.edges is _NO_EDGES:
            return None
        node = Node(name, out, self.edges, functools.partial(rule, self.combine), saved)
        node.terms = 2
        return node

    def as_skip(self) -> tuple[Skip, Edge] | None:
        """A bare batch norm is computed inside the chain that it is added to, and its result is never stored."""
        with self.lock:
            if self.inputs is None or self.chain != "batch_norm":
                return None
            x, statistics, _ = self.inputs
            node = self._node(self.chain, x, _backward, x, statistics, None) if state.grad else None
            return Skip(x, statistics), node

    def pooled(self, window: Window, shape: Shape) -> Tensor | None:
        with self.lock:
            if self.inputs is None or self.chain not in _BEFORE_POOL:
                return None
            x, statistics, _ = self.inputs
            tracked = state.grad and self.edges is not _NO_EDGES
            picked, where = self.backend.max_pool2d(x, window, shape, statistics)
            out, mask = self.backend.batch_norm_apply(picked, statistics, None, self.chain.endswith("relu"), tracked)
            tensor = Tensor(out)
            if tracked:
                saved = window, where, picked, x, statistics, mask
                tensor._node = self._node(f"{self.chain}+max_pool2d", out, _pooled_backward, *saved)
                tensor._requires_grad = True
            return tensor

    def followed_by(self, op: str, other: Tensor | None) -> Tensor | None:
        skip, edges = None, self.edges if state.grad else _NO_EDGES
        if other is not None:
            skip, edge = _skip_of(other)
            if edge is not None:
                edges = (*edges[:3], edge)
        with self.lock:
            if self.inputs is None:
                return None
            x, statistics, earlier = self.inputs
            return Deferred(RULES[self.chain, op], x, statistics, skip or earlier, edges, self.combine).tensor()


def _skip_of(tensor: Tensor) -> tuple[Skip, Edge]:
    tensor._guard()
    pending = tensor._pending
    if isinstance(pending, Deferred) and (found := pending.as_skip()):
        return found
    values = tensor._array
    values.storage.before_read()  # so that a launch never waits for the engine while it holds the lock
    edges = edges_of((tensor,))
    return Skip(values), edges[0] if edges else None


def normalize(x: Array, statistics: Array, inputs: Sequence[Tensor | None], combine: Combine) -> Tensor:
    """The result of a batch norm whose `inputs` are its input, weight and bias."""
    edges = edges_of(inputs)
    tensor = Deferred("batch_norm", x, statistics, None, (*edges, None) if edges else _NO_EDGES, combine).tensor()
    if not settings.current().fusion:
        _ = tensor._array
    return tensor


def fuse(op: str, tensor: Tensor, other: Tensor | None = None) -> Tensor | None:
    """The deferred result of `op(tensor, other)`, if a rule covers it."""
    pending = tensor._pending
    if not isinstance(pending, Deferred) or (pending.chain, op) not in RULES:
        return None
    if other is not None:
        like = other._pending or other._array
        if like.shape != pending.shape or like.dtype is not pending.dtype or like.backend is not pending.backend:
            return None
    return pending.followed_by(op, other)


def max_pool(tensor: Tensor, window: Window, shape: Shape) -> Tensor | None:
    """The pooled tensor, if it is a deferred one that can be pooled before it is computed."""
    pending = tensor._pending
    return pending.pooled(window, shape) if isinstance(pending, Deferred) else None


def _backward(
    combine: Combine, grads: list[Array], needs: Sequence[bool], x: Array, statistics: Array, mask: Any
) -> tuple[Array | None, ...]:
    backend = x.backend
    sums = backend.batch_norm_sums(grads, x, statistics, mask, needs[3])
    grads.clear()  # frees the terms before the next allocation
    grad_x = None
    if needs[0]:
        combined, count = combine(sums)
        grad_x = backend.batch_norm_input_gradient(combined, x, statistics, count)
    return grad_x, sums.weight, sums.bias, sums.output


def _pooled_backward(
    combine: Combine,
    grads: list[Array],
    needs: Sequence[bool],
    window: Window,
    where: Array,
    picked: Array,
    x: Array,
    statistics: Array,
    mask: Any,
) -> tuple[Array | None, ...]:
    """Only the picked values have a gradient, so the sums over them are those over all of `x`."""
    backend = x.backend
    sums = backend.batch_norm_sums(grads, picked, statistics, mask, True)
    grads.clear()
    grad_x = None
    if needs[0]:
        combined, count = combine(sums)
        grad_x = backend.pooled_norm_input_gradient(combined, where, window, x, statistics, count)
    return grad_x, sums.weight, sums.bias, None
