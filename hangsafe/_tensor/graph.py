"""The graph that ops record. Nodes point only at their inputs and save arrays, never tensors, so it has no cycles."""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from hangsafe._base import capturing
from hangsafe._device.array import Array
from hangsafe._tensor.modes import state
from hangsafe._tensor.tensor import Tensor

# Called as rule(grad, needs, *saved), it gives a gradient or None for each input. A gradient may still have the
# broadcast shape or the result's type. A rule holds arrays only through `saved`, which is checked and freed. If it
# gives the same memory to two inputs, it marks that memory with `aliases_of`.
Rule = Callable[..., Sequence[Any]]

_sequence = itertools.count()
_thread = capturing.thread


class Watch:
    """Who wants to see the gradient of one node's result."""

    def __init__(self) -> None:
        self.hooks: OrderedDict[int, Callable[[Tensor], Tensor | None]] = OrderedDict()
        self.keeper: weakref.ref[Tensor] | None = None  # the tensor that retains it


def next_order() -> int:
    """Lower than the order of every node that is made from now on, and higher than all before."""
    return next(_sequence)


class Node:
    """How one result was made. Its `order` is higher than that of every node that it points to."""

    __slots__ = ("name", "edges", "rule", "saved", "versions", "shape", "dtype", "order", "terms", "watch")

    def __init__(self, name: str, output: Array, edges: Sequence[Edge], rule: Rule, saved: Sequence[Any]) -> None:
        self.name = name
        self.edges = edges
        self.rule = rule
        self.saved: Sequence[Any] | None = saved
        self.versions = [(each.storage, each.storage.version) for each in saved if hasattr(each, "storage")]
        self.shape = output.shape
        self.dtype = output.dtype
        self.order = next(_sequence)
        self.terms = 1  # if more, the rule takes a list of up to that many terms of the gradient, unsummed
        self.watch: Watch | None = None

    def __repr__(self) -> str:
        return f"<backward of {self.name}>"

    def unpack(self, retain: bool) -> Sequence[Any]:
        saved = self.saved
        if saved is None:
            raise RuntimeError(
                f"backward: the values that {self.name} saved were freed by an earlier backward. Pass "
                "retain_graph=True to that one, or .detach() what is carried from one step to the next."
            )
        for storage, version in self.versions:
            if storage.version != version:
                raise RuntimeError(
                    f"backward: a tensor that {self.name} needs for its gradient was modified by an in-place op. "
                    "Modify a .clone() of it, or call backward first."
                )
        if saved and not retain:
            self.saved = None
            self.versions = []
        return saved


Edge = Node | Tensor | None  # where an input's gradient goes: to the op that made it, to a leaf, or nowhere


def edges_of(inputs: Sequence[Tensor | None]) -> list[Edge] | None:
    """None if no gradient is wanted. The inputs' arrays must have been read."""
    if _thread.step is not None:
        for tensor in inputs:
            if tensor is not None:
                tensor._guard()
    for tensor in inputs:
        if tensor is not None and tensor._requires_grad:
            if not state.grad:
                return None
            return [(each._node or each) if each is not None and each._requires_grad else None for each in inputs]
    return None


def result(
    name: str, array: Array, inputs: Sequence[Tensor | None], rule: Rule | None = None, saved: Sequence[Any] = ()
) -> Tensor:
    """Wraps an op's result, and records `rule` if an input wants a gradient."""
    tensor = Tensor(array)
    edges = edges_of(inputs)
    if edges is not None and rule is not None and array.dtype.is_floating_point:
        tensor._node = Node(name, array, edges, rule, saved)
        tensor._requires_grad = True
    return tensor


def tracks(tensor: Tensor | None) -> bool:
    """Whether an op on this tensor would have to give it a gradient."""
    return tensor is not None and tensor._requires_grad and state.grad


def pass_through(grad: Array, needs: Sequence[bool]) -> tuple[Array]:
    """The rule of a copy, a cast or a broadcast."""
    return (grad,)
