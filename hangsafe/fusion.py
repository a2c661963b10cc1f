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
from hangsafe.autograd.graph import Edge, Node, edges_of
from hangsafe.autograd.modes import state
from hangsafe.backends.interface import NormGradients
from hangsafe.tensors import Tensor, deferred

# (what is deferred, the next op): what is deferred then. Each chain is one `batch_norm_apply`.
RULES = {
    ("batch_norm", "relu"): "batch_norm+relu",
    ("batch_norm", "add"): "batch_norm+add",
    ("batch_norm+add", "relu"): "batch_norm+add+relu",
}

# Between the two backward passes: turns this device's sums into those that the input's gradient needs, and says how
# many values per channel they cover (None for running statistics). Replicas that share statistics add theirs up here.
Combine = Callable[[NormGradients], tuple[NormGradients, int | None]]
_NO_EDGES: Sequence[Edge] = (None, None, None, None)


class Deferred:
    """A batch norm whose statistics are known, and what follows it. Edges are those of x, weight, bias and skip."""

    __slots__ = ("chain", "shape", "dtype", "backend", "edges", "inputs", "combine", "outcome", "lock", "__weakref__")

    def __init__(
        self, chain: str, x: Array, statistics: Array, skip: Array | None, edges: Sequence[Edge], combine: Combine
    ) -> None:
        self.chain = chain
        self.shape = x.shape
        self.dtype = x.dtype
        self.backend = x.backend
        self.edges = edges
        self.inputs: tuple[Array, Array, Array | None] | None = (x, statistics, skip)
        self.combine = combine
        self.outcome: tuple[Array, Node | None]
        self.lock = threading.Lock()
        launch_before_overwrite(x.storage, self)
        if skip is not None:
            launch_before_overwrite(skip.storage, self)

    def tensor(self) -> Tensor:
        return deferred(self, self.edges is not _NO_EDGES)

    def launch(self) -> tuple[Array, Node | None]:
        with self.lock:
            if self.inputs is not None:
                x, statistics, skip = self.inputs
                tracked = self.edges is not _NO_EDGES
                out, mask = self.backend.batch_norm_apply(x, statistics, skip, self.chain.endswith("relu"), tracked)
                node = None
                if tracked:
                    rule = functools.partial(_backward, self.combine)
                    node = Node(self.chain, out, self.edges, rule, (x, statistics, mask))
                    node.terms = 2
                self.outcome = out, node
                self.inputs = None
            return self.outcome

    def followed_by(self, op: str, other: Tensor | None) -> Tensor | None:
        skip, edges = None, self.edges if state.grad else _NO_EDGES
        if other is not None:
            skip = other._array
            skip.storage.before_read()  # so that a launch never waits for the engine while it holds the lock
            more = edges_of((other,))
            if more is not None:
                edges = (*edges[:3], *more)
        with self.lock:
            if self.inputs is None:
                return None
            x, statistics, earlier = self.inputs
            return Deferred(RULES[self.chain, op], x, statistics, skip or earlier, edges, self.combine).tensor()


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
