"""The backward pass: one loop on the calling thread, from the newest op to the oldest."""

from __future__ import annotations

import heapq
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from hangsafe._base import capturing
from hangsafe._base.checks import keywords
from hangsafe._device import compute, layout
from hangsafe._device.array import Array
from hangsafe._tensor.aliasing import aliases_of
from hangsafe._tensor.graph import Edge, Node
from hangsafe._tensor.tensor import Tensor


class _Thread(threading.local):
    running: _Pass | None = None


_thread = _Thread()


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook or a rule: runs `callback` when the backward pass in progress has finished."""
    running().callbacks.append(callback)


def running() -> _Pass:
    """From a hook or a rule: the backward pass in progress."""
    if _thread.running is None:
        raise RuntimeError("no backward pass is running on this thread")
    return _thread.running


@keywords
def backward(self: Tensor, gradient: Tensor | None = None, retain_graph: bool | None = None) -> None:
    """Adds this tensor's gradient to the `.grad` of every leaf that it was computed from."""
    array = self._array
    if not self.requires_grad:
        raise RuntimeError(
            "backward: got a tensor with no history, expected one computed, outside no_grad, from a tensor "
            "with requires_grad=True"
        )
    if gradient is None:
        if math.prod(array.shape) != 1:
            raise ValueError(f"backward: got shape {array.shape}, expected one element, or a `gradient` of that shape")
        seed = compute.full(array.backend, array.shape, 1, array.dtype)
    else:
        seed = gradient._array
        if seed.shape != array.shape or seed.backend is not array.backend:
            raise ValueError(f"backward: got a gradient that is {gradient._describe()}, expected {self._describe()}")
        aliases_of(seed.storage)
        seed = compute.cast(seed, array.dtype)
    backward_from([(self, seed)], bool(retain_graph), deliver)


def backward_from(seeds: Sequence[tuple[Tensor, Array]], retain: bool, give: Callable[[Tensor, Array], None]) -> None:
    """One pass from several tensors, each with its gradient. `give` gets each leaf's total."""
    roots = [(tensor._node or tensor, seed) for tensor, seed in seeds]
    this = _Pass([edge for edge, _ in roots], retain, give)
    outer, _thread.running = _thread.running, this
    try:
        this.run(roots)
        for callback in this.callbacks:
            callback()
    finally:
        _thread.running = outer


class _Pass:
    def __init__(self, roots: Sequence[Edge], retain: bool, give: Callable[[Tensor, Array], None]) -> None:
        self.retain = retain
        self.give = give
        self.callbacks: list[Callable[[], None]] = []
        self.queue: list[tuple[int, Node]] = []
        self.terms: dict[Node, list[Any]] = {}
        self.uses = _count_leaf_uses(roots)  # by the leaf's id, how many are still to come
        self.partial: dict[int, Array] = {}  # for leaves with uses still to come
        self.accumulated: set[int] = set()  # the leaves that had a gradient before this pass

    def run(self, roots: Sequence[tuple[Node | Tensor, Array]]) -> None:
        for edge, seed in roots:
            if isinstance(edge, Node):
                self.to_node(edge, seed)
            else:
                self.to_leaf(edge, seed)
        while self.queue:
            self.step(heapq.heappop(self.queue)[1])

    def step(self, node: Node) -> None:
        """A method of its own, so that the gradients that it holds are freed before the next step allocates."""
        edges = node.edges
        for edge, grad in zip(edges, self.apply(node), strict=False):
            if isinstance(edge, Node):
                self.to_node(edge, grad)
            elif edge is not None:
                self.to_leaf(edge, grad)

    def apply(self, node: Node) -> Any:
        terms = self.terms.pop(node)
        if not terms:
            return [None] * len(node.edges)
        needs = [edge is not None for edge in node.edges]
        return node.rule(terms[0] if node.terms == 1 else terms, needs, *node.unpack(self.retain))

    def to_node(self, node: Node, grad: Any) -> None:
        terms = self.terms.get(node)
        if terms is None:
            terms = self.terms[node] = []
            heapq.heappush(self.queue, (-node.order, node))
        if grad is None:
            return
        if type(grad) is not tuple and (grad.shape != node.shape or grad.dtype is not node.dtype):
            grad = compute.sum_to(grad, node.shape, node.dtype)
        if len(terms) < node.terms:
            terms.append(grad)
        else:
            terms[-1] = compute.map("add", terms[-1], grad)

    def to_leaf(self, leaf: Tensor, grad: Array | None) -> None:
        key = id(leaf)
        total = self.partial.pop(key, None)
        if grad is not None:
            array = leaf._array
            if grad.shape != array.shape or grad.dtype is not array.dtype:
                grad = compute.sum_to(grad, array.shape, array.dtype)
            total = grad if total is None else compute.map("add", total, grad)
        self.uses[key] -= 1
        if total is None:
            return
        if self.uses[key]:
            self.partial[key] = total
        else:
            self.give(leaf, total)


def _count_leaf_uses(roots: Sequence[Edge]) -> dict[int, int]:
    uses: dict[int, int] = {}
    seen: set[Node] = set()
    stack = [roots]
    while stack:
        for edge in stack.pop():
            if isinstance(edge, Node):
                if edge not in seen:
                    seen.add(edge)
                    stack.append(edge.edges)
            elif edge is not None:
                uses[id(edge)] = uses.get(id(edge), 0) + 1
    return uses


def deliver(leaf: Tensor, grad: Array) -> None:
    """Adds to the leaf's `.grad`."""
    if not leaf._requires_grad:
        return
    existing = leaf.grad
    if existing is not None:
        running().accumulated.add(id(leaf))
        total = existing._array
        total.backend.map("add", (total, grad), total.shape, total.dtype, total)
    else:
        strides = layout.dense_like(grad.shape, leaf._array.strides)
        if grad.storage.aliases is not None or not layout.same_layout(grad.shape, grad.strides, strides):
            grad = compute.copy(grad, strides)
        capturing.assign(leaf, "_grad", Tensor(grad))
    if leaf._on_gradient is not None:
        leaf._on_gradient(leaf)
