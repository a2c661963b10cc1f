"""The backward pass: one loop on the calling thread, from the newest op to the oldest."""

from __future__ import annotations

import functools
import heapq
import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hangsafe._base import capturing
from hangsafe._device import compute, layout
from hangsafe._device.array import Array
from hangsafe._tensor.aliasing import aliases_of
from hangsafe._tensor.graph import Edge, Node, Watch
from hangsafe._tensor.modes import no_grad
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


def seeds_for(op: str, outputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[tuple[Tensor, Array]]:
    if len(gradients) != len(outputs):
        raise ValueError(f"{op}: got {len(gradients)} gradients, expected one for each of {len(outputs)} outputs")
    return [(output, _seed(op, output, gradient)) for output, gradient in zip(outputs, gradients, strict=True)]


def _seed(op: str, output: Tensor, gradient: Tensor | None) -> Array:
    array = output._array
    if not output.requires_grad:
        raise RuntimeError(
            f"{op}: got a tensor with no history, expected one computed, outside no_grad, from a tensor "
            "with requires_grad=True"
        )
    if gradient is None:
        if math.prod(array.shape) != 1:
            raise ValueError(f"{op}: got shape {array.shape}, expected one element, or a `gradient` of that shape")
        return compute.full(array.backend, array.shape, 1, array.dtype)
    seed = gradient._array
    if seed.shape != array.shape or seed.backend is not array.backend:
        raise ValueError(f"{op}: got a gradient that is {gradient._describe()}, expected {output._describe()}")
    aliases_of(seed.storage)
    return compute.cast(seed, array.dtype)


def edge_of(op: str, tensor: Tensor) -> Node | Tensor:
    """Where all of a tensor's gradient passes."""
    _ = tensor._array
    if not tensor._requires_grad:
        raise RuntimeError(f"{op}: got a tensor that does not require grad")
    if tensor._is_bypassed:
        raise RuntimeError(
            f"{op}: this tensor has been fused with an op that used it, so its gradient is never computed. Call "
            ".retain_grad() on it before it is used, or set HANGSAFE_FUSION=0."
        )
    return tensor._node or tensor


def backward_from(seeds: Sequence[tuple[Tensor, Array]], retain: bool, give: Callable[[Tensor, Array], None]) -> None:
    """One pass from several tensors, each with its gradient. `give` gets each leaf's total."""
    _Pass([(tensor._node or tensor, seed) for tensor, seed in seeds], retain, give).run()


def gradients(
    seeds: Sequence[tuple[Tensor, Array]], wanted: Sequence[Node | Tensor], retain: bool, since: int | None = None
) -> list[Array | None]:
    """What arrives at each of `wanted`, computing nothing that leads elsewhere.

    With `since`, this is a part of another pass, which sees to the leaves and to the nodes of a lower order.
    """
    found: dict[int, Array] = {}

    def give(edge: Any, grad: Array) -> None:
        is_own_leaf = since is None and isinstance(edge, Tensor) and edge._backward_hooks
        found[id(edge)] = _through(edge._backward_hooks, grad) if is_own_leaf else grad
        aliases_of(found[id(edge)].storage)

    roots = [(tensor._node or tensor, seed) for tensor, seed in seeds]
    _PartialPass(roots, retain, give, {id(edge) for edge in wanted}, since or 0).run()
    return [found.get(id(edge)) for edge in wanted]


def reach(roots: Sequence[Edge], since: int = 0) -> tuple[list[Node], list[Node | Tensor]]:
    """The nodes under `roots` from the order `since` on, and each use that they make of a leaf or an older node."""
    inner: dict[Node, None] = {}
    ends: list[Node | Tensor] = []
    stack = [roots]
    while stack:
        for edge in stack.pop():
            if isinstance(edge, Node) and edge.order >= since:
                if edge not in inner:
                    inner[edge] = None
                    stack.append(edge.edges)
            elif edge is not None:
                ends.append(edge)
    return list(inner), ends


class _Pass:
    def __init__(self, roots: Sequence[tuple[Edge, Array]], retain: bool, give: Callable[[Any, Array], None]) -> None:
        self.roots = roots
        self.retain = retain
        self.give = give
        self.callbacks: list[Callable[[], None]] = []
        self.queue: list[tuple[int, Node]] = []
        self.terms: dict[Node, list[Any]] = {}
        self.uses = self.count_uses()  # by the leaf's id, how many are still to come
        self.partial: dict[int, Array] = {}  # for leaves with uses still to come
        self.accumulated: set[int] = set()  # the leaves that had a gradient before this pass

    def count_uses(self) -> dict[int, int]:
        return Counter(map(id, reach([edge for edge, _ in self.roots])[1]))

    def run(self) -> None:
        outer, _thread.running = _thread.running, self
        try:
            self.send([edge for edge, _ in self.roots], [seed for _, seed in self.roots])
            while self.queue:
                self.step(heapq.heappop(self.queue)[1])
            for callback in self.callbacks:
                callback()
        finally:
            _thread.running = outer

    def step(self, node: Node) -> None:
        """A method of its own, so that the gradients that it holds are freed before the next step allocates."""
        self.send(node.edges, self.apply(node, node.edges, self.arrived(node)))

    def arrived(self, node: Node) -> list[Any]:
        terms = self.terms.pop(node)
        return terms if node.watch is None or not terms else [_watched(node, node.watch, _total(terms))]

    def apply(self, node: Node, edges: Sequence[Edge], terms: list[Any]) -> Any:
        if not terms:
            return [None] * len(edges)
        needs = [edge is not None for edge in edges]
        return node.rule(terms[0] if node.terms == 1 else terms, needs, *node.unpack(self.retain))

    def send(self, edges: Sequence[Edge], grads: Sequence[Any]) -> None:
        for edge, grad in zip(edges, grads):  # noqa: B905  (the keyword doubles its cost)
            if isinstance(edge, Node):
                self.to_node(edge, grad)
            elif edge is not None:
                self.to_leaf(edge, grad)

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


class _PartialPass(_Pass):
    def __init__(
        self,
        roots: Sequence[tuple[Edge, Array]],
        retain: bool,
        give: Callable[[Any, Array], None],
        wanted: set[int],
        since: int,
    ) -> None:
        self.wanted, self.since = wanted, since
        self.edges: dict[Node, list[Edge]] = {}  # of the nodes that lead to something wanted, those edges that do
        for node in sorted(reach([edge for edge, _ in roots], since)[0], key=lambda node: node.order):
            edges = [self.if_useful(edge) for edge in node.edges]
            if any(edge is not None for edge in edges):
                self.edges[node] = edges
        super().__init__([(self.if_useful(edge), seed) for edge, seed in roots], retain, give)

    def if_useful(self, edge: Edge) -> Edge:
        return edge if id(edge) in self.wanted or (isinstance(edge, Node) and edge in self.edges) else None

    def count_uses(self) -> dict[int, int]:
        return Counter(id(edge) for edges in [[edge for edge, _ in self.roots], *self.edges.values()] for edge in edges)

    def step(self, node: Node) -> None:
        terms = self.terms.pop(node) if node.order < self.since else self.arrived(node)
        if terms and id(node) in self.wanted:
            terms = [_total(terms)]
            self.give(node, terms[0])
        if (edges := self.edges.get(node)) is not None:
            self.send(edges, self.apply(node, edges, terms))


def _total(terms: Sequence[Array]) -> Array:
    return functools.reduce(lambda first, second: compute.map("add", first, second), terms)


def private(grad: Array) -> Array:
    """A gradient that the user's code may modify without harming another branch of the graph."""
    shared = grad.storage.aliases is not None or not layout.is_dense(grad.shape, grad.strides)
    return compute.copy(grad) if shared else grad


def _through(hooks: Mapping[int, Callable[[Tensor], Tensor | None]], grad: Array) -> Array:
    tensor = Tensor(private(grad))
    for hook in list(hooks.values()):
        with no_grad():
            changed = hook(tensor)
        if changed is not None:
            got = changed._describe() if isinstance(changed, Tensor) else type(changed).__name__
            if got != tensor._describe():
                raise ValueError(f"backward: a hook returned {got}, expected None or {tensor._describe()}")
            tensor = changed
    aliases_of(tensor._array.storage)  # the hook may have kept it
    return tensor._array


def _watched(node: Node, watch: Watch, grad: Array) -> Array:
    if watch.hooks:
        grad = _through(watch.hooks, grad)
    keeper = watch.keeper() if watch.keeper is not None else None
    if keeper is not None and keeper._node is node:
        aliases_of(grad.storage)
        accumulate(keeper, grad)
    return grad


def deliver(leaf: Tensor, grad: Array) -> None:
    """Adds to the leaf's `.grad`."""
    if not leaf._requires_grad:
        return
    if leaf._backward_hooks:
        grad = _through(leaf._backward_hooks, grad)
    if leaf._grad is not None:
        running().accumulated.add(id(leaf))
    accumulate(leaf, grad)
    if leaf._post_accumulate_grad_hooks:
        for hook in list(leaf._post_accumulate_grad_hooks.values()):
            with no_grad():
                hook(leaf)
    if leaf._on_gradient is not None:
        leaf._on_gradient(leaf)


def accumulate(leaf: Tensor, grad: Array) -> None:
    existing = leaf.grad
    if existing is not None:
        total = existing._array
        total.backend.map("add", (total, grad), total.shape, total.dtype, total)
    else:
        strides = layout.dense_like(grad.shape, leaf._array.strides)
        is_alike = grad.strides == strides or layout.same_layout(grad.shape, grad.strides, strides)
        if grad.storage.aliases is not None or not is_alike:
            grad = compute.copy(grad, strides)
        capturing.assign(leaf, "_grad", Tensor(grad))
