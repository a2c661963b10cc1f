"""Gradients: computing them, and looking at them on the way."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hangsafe._base import capturing, hooks
from hangsafe._base.hooks import RemovableHandle, Table
from hangsafe._tensor import backward as passes
from hangsafe._tensor.graph import Node, Watch
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

Tensors = Tensor | Iterable[Tensor]


def listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def first_order(op: str, create_graph: bool) -> None:
    if create_graph:
        raise NotImplementedError(
            f"{op}: create_graph=True is not supported, because there are only first derivatives. For a gradient "
            "penalty, use a finite difference of two forward passes, or spectral normalisation."
        )


def run_backward(
    outputs: Sequence[Tensor], given: Sequence[Tensor | None], retain: bool, inputs: Tensors | None
) -> None:
    seeds = passes.seeds_for("backward", outputs, given)
    if inputs is None:
        return passes.backward_from(seeds, retain, passes.deliver)
    tensors = list(dict.fromkeys(listed(inputs)))
    found = passes.gradients(seeds, [passes.edge_of("backward", tensor) for tensor in tensors], retain)
    for tensor, grad in zip(tensors, found, strict=True):
        if grad is not None and not tensor.retains_grad:
            passes.accumulate(tensor, grad)


@export("Tensor")
def backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Adds this tensor's gradient to the `.grad` of every leaf that it was computed from, or of `inputs` alone."""
    first_order("backward", create_graph)
    run_backward([self], [gradient], bool(retain_graph), inputs)


def _watch(node: Node) -> Watch:
    if node.watch is None:
        node.watch = Watch()
    return node.watch


def _leaf_table(leaf: Tensor, name: str) -> Table:
    reference = weakref.ref(leaf)

    def capture_anew(key: object) -> None:
        """A captured step depends on the leaf's array already, so an equal one costs its replays no other check."""
        if (tensor := reference()) is not None and capturing.thread.step is None:
            tensor._array = tensor._array.view(tensor._array.shape, tensor._array.strides)

    if getattr(leaf, name) is None:
        setattr(leaf, name, Table(capture_anew))
    return getattr(leaf, name)


@export("Tensor")
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Calls `hook(gradient)` in each backward pass. A result other than None replaces the gradient."""
    edge = passes.edge_of("register_hook", self)
    return hooks.register(_watch(edge).hooks if isinstance(edge, Node) else _leaf_table(edge, "_backward_hooks"), hook)


@export("Tensor")
def register_post_accumulate_grad_hook(self: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Calls `hook(leaf)` once a backward pass has added to its `.grad`."""
    if passes.edge_of("register_post_accumulate_grad_hook", self) is not self:
        raise RuntimeError("register_post_accumulate_grad_hook: got a tensor with history, expected a leaf")
    return hooks.register(_leaf_table(self, "_post_accumulate_grad_hooks"), hook)


@export("Tensor")
def retain_grad(self: Tensor) -> None:
    """Gives a tensor that is not a leaf a `.grad` too."""
    edge = passes.edge_of("retain_grad", self)
    if isinstance(edge, Node):
        self.retains_grad = True
        _watch(edge).keeper = weakref.ref(self)


@export("Tensor")
def detach_(self: Tensor) -> Tensor:
    _ = self._array
    self._family = self._node = None
    return self.requires_grad_(False)
