"""Deferred ops, and the rules that fuse the ops which follow into them.

A deferred op is pure: it is launched when any thread needs its value or is about to overwrite an input, or never.
Fusing makes a longer op and leaves the shorter as it was, so an intermediate with a second reader launches its own.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Sequence

from hangsafe._base import settings
from hangsafe._device.array import Array
from hangsafe._device.interface import Skip, Window
from hangsafe._device.layout import Shape
from hangsafe._tensor import norm_gradients
from hangsafe._tensor.aliasing import changes_unseen
from hangsafe._tensor.graph import Edge, Node, edges_of
from hangsafe._tensor.modes import state
from hangsafe._tensor.tensor import Tensor, deferred

# (what is deferred, the next op): what is deferred then. Each chain is one `batch_norm_apply`.
RULES = {
    ("batch_norm", "relu"): "batch_norm+relu",
    ("batch_norm", "add"): "batch_norm+add",
    ("batch_norm+add", "relu"): "batch_norm+add+relu",
}
# Chains that keep or reverse each channel's order, so that a max pool can pick first and leave less to compute.
_BEFORE_POOL = ("batch_norm", "batch_norm+relu")
_NO_EDGES: Sequence[Edge] = (None, None, None, None)
_SHARED = -1


class Deferred:
    """A batch norm whose statistics are known, and what follows it. Edges are those of x, weight, bias and skip.

    `count` is as for `norm_gradients.chain`, or _SHARED, and then the first edge leads to the norm's second pass.
    """

    __slots__ = ("chain", "shape", "dtype", "backend", "edges", "inputs", "count", "outcome", "lock", "__weakref__")

    def __init__(
        self, chain: str, x: Array, statistics: Array, skip: Skip | None, edges: Sequence[Edge], count: int | None
    ) -> None:
        self.chain = chain
        self.shape = x.shape
        self.dtype = x.dtype
        self.backend = x.backend
        self.edges = edges
        self.inputs: tuple[Array, Array, Skip | None] | None = (x, statistics, skip)
        self.count = count
        self.outcome: tuple[Array, Node | None]
        self.lock = threading.Lock()
        x.storage.launch_before_overwrite(self)
        if skip is not None:
            skip.values.storage.launch_before_overwrite(self)

    def tensor(self) -> Tensor:
        return deferred(self, self.edges is not _NO_EDGES)

    def launch(self) -> tuple[Array, Node | None]:
        with self.lock:
            if self.inputs is not None:
                x, statistics, skip = self.inputs
                tracked = self.edges is not _NO_EDGES
                out, mask = self.backend.batch_norm_apply(x, statistics, skip, self.chain.endswith("relu"), tracked)
                self.outcome = out, self._node(out, x, statistics, mask)
                self.inputs = None
            return self.outcome

    def _node(self, out: Array, *saved: object) -> Node | None:
        if self.edges is _NO_EDGES:
            return None
        is_shared = self.count == _SHARED
        rule = norm_gradients.first_pass if is_shared else functools.partial(norm_gradients.chain, self.count)
        node = Node(self.chain, out, self.edges, rule, saved)
        node.terms = 2
        return node

    def as_skip(self) -> tuple[Skip, Edge] | None:
        """A bare batch norm is computed inside the chain that it is added to, and its result is never stored."""
        with self.lock:
            if self.inputs is None or self.chain != "batch_norm":
                return None
            x, statistics, _ = self.inputs
            node = self._node(x, x, statistics, None) if state.grad else None
            return Skip(x, statistics), node

    def pooled(self, window: Window, shape: Shape) -> Tensor | None:
        with self.lock:
            if self.inputs is None or self.chain not in _BEFORE_POOL or self.count == _SHARED:
                return None
            x, statistics, _ = self.inputs
            tracked = state.grad and self.edges is not _NO_EDGES
            picked, where = self.backend.max_pool2d(x, window, shape, statistics)
            out, mask = self.backend.batch_norm_apply(picked, statistics, None, self.chain.endswith("relu"), tracked)
            tensor = Tensor(out)
            if tracked:
                rule = functools.partial(norm_gradients.pooled, self.count)
                saved = window, where, picked, x, statistics, mask
                tensor._node = Node(f"{self.chain}+max_pool2d", out, self.edges, rule, saved)
                tensor._node.terms = 2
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
            return Deferred(RULES[self.chain, op], x, statistics, skip or earlier, edges, self.count).tensor()


def _deferred_in(tensor: Tensor) -> Deferred | None:
    tensor._guard()  # which launches one from outside a captured step: a replay must read its memory
    pending = tensor._pending
    return pending if isinstance(pending, Deferred) else None


def _skip_of(tensor: Tensor) -> tuple[Skip, Edge]:
    if (pending := _deferred_in(tensor)) and (found := pending.as_skip()):
        return found
    values = tensor._array
    values.storage.before_read()  # so that a launch never waits for the engine while it holds the lock
    edges = edges_of((tensor,))
    return Skip(values), edges[0] if edges else None


def normalize(x: Array, statistics: Array, inputs: Sequence[Tensor | None], count: int | None) -> Tensor:
    """The result of a batch norm whose `inputs` are its input, weight and bias."""
    edges = edges_of(inputs)
    return _start(x, statistics, (*edges, None) if edges else _NO_EDGES, count)


def normalize_shared(
    x: Array, statistics: Array, inputs: Sequence[Tensor | None], combine: norm_gradients.Combine
) -> Tensor:
    """The same, where replicas or ranks meet in the backward pass.

    They must meet once and in the same order, whichever results each has read and when. So the node that meets is made
    now, and every chain leads to it.
    """
    edges = edges_of(inputs)
    if not edges:
        return _start(x, statistics, _NO_EDGES, _SHARED)
    node = Node("batch_norm", x, edges, functools.partial(norm_gradients.second_pass, combine), (x, statistics))
    node.terms = sys.maxsize
    return _start(x, statistics, (node, None, None, None), _SHARED)


def _start(x: Array, statistics: Array, edges: Sequence[Edge], count: int | None) -> Tensor:
    tensor = Deferred("batch_norm", x, statistics, None, edges, count).tensor()
    if not settings.current().fusion or changes_unseen(x.storage):
        _ = tensor._array
    return tensor


def fuse(op: str, tensor: Tensor, other: Tensor | None = None) -> Tensor | None:
    """The deferred result of `op(tensor, other)`, if a rule covers it."""
    pending = _deferred_in(tensor)
    if pending is None or (pending.chain, op) not in RULES:
        return None
    if other is not None:
        like = other._pending or other._array
        if like.shape != pending.shape or like.dtype is not pending.dtype or like.backend is not pending.backend:
            return None
        if isinstance(like, Array) and changes_unseen(like.storage):
            return None
    return _absorbing(pending.followed_by(op, other), tensor, other)


def _absorbing(result: Tensor | None, *inputs: Tensor | None) -> Tensor | None:
    if result is not None and result._requires_grad:
        for tensor in inputs:
            if tensor is not None and tensor._pending is not None:
                tensor._is_bypassed = True
    return result


def max_pool(tensor: Tensor, window: Window, shape: Shape) -> Tensor | None:
    """The pooled tensor, if it is a deferred one that can be pooled before it is computed."""
    pending = _deferred_in(tensor)
    # A dilated window may lie wholly in the padding, where there is nothing to pick.
    return _absorbing(pending.pooled(window, shape), tensor) if pending and window.dilation == (1, 1) else None
