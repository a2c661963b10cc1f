"""The history of tensors that share memory, when an in-place op changes one of them.

The root gets a node that puts the written part into its old value, and every live view is taken from that anew.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hangsafe._device import compute, layout
from hangsafe._device.array import Array
from hangsafe._device.layout import Shape
from hangsafe._tensor.aliasing import Family
from hangsafe._tensor.graph import Edge, Node
from hangsafe._tensor.tensor import Tensor


class Place(NamedTuple):
    """Where an array lies in its storage, without keeping that alive."""

    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def of(cls, x: Array, start: int = 0) -> Place:
        return cls(x.shape, x.strides, x.offset - start)

    def beside(self, other: Array) -> Array:
        """The array itself, given another on the same storage."""
        return other.view(self.shape, self.strides, self.offset - other.offset)


def root_edge(family: Family) -> Edge:
    root = family.root()
    if root is None or root._family is not family:
        return family.node
    return (root._node or root) if root._requires_grad else None


def check_recordable(op: str, family: Family) -> None:
    if isinstance(root_edge(family), Tensor):
        raise RuntimeError(
            f"{op}: got a view of a leaf that requires grad, which can be modified in place only under no_grad()"
        )
    root = family.array
    if len(family.members()) > 1 and (family.is_sealed or layout.may_overlap(root.shape, root.strides)):
        raise RuntimeError(
            f"{op}: cannot record a gradient for this write, because the tensor shares memory with an expanded tensor "
            "or with the input of an autograd.Function. Use the out-of-place form, or .clone() first."
        )


def view_node(root: Array, edge: Edge, view: Array) -> Node | None:
    if edge is None:
        return None
    places = Place.of(root, root.offset), Place.of(view, root.offset)
    return Node("view", view, [edge], functools.partial(_view_rule, *places), ())


def record_write(family: Family, written: Array, edge: Edge) -> None:
    """The part `written` now has the value that `edge` leads to."""
    root, before = family.array, root_edge(family)
    places = Place.of(root, root.offset), Place.of(written, root.offset)
    if places[0] == places[1]:
        before = None
    node = None
    if before is not None or edge is not None:
        node = Node("write", root, [before, edge], functools.partial(_write_rule, *places), ())
    set_history(family, node)


def set_history(family: Family, node: Node | None) -> None:
    was_tracked = root_edge(family) is not None
    family.node = node
    for member in family.members():
        if member is family.root():
            member._set_history(node)
        elif member._requires_grad or not was_tracked:  # a view that was made under no_grad stays without
            member._set_history(view_node(family.array, node, member._array))


def _memory(root: Place, grad: Array) -> Array:
    return grad.backend.empty((layout.extent(root.shape, root.strides),), grad.dtype)


def _view_rule(root: Place, view: Place, grad: Array, needs: Sequence[bool]) -> tuple[Array]:
    backend = grad.backend
    if layout.may_overlap(view.shape, view.strides):
        size, flat = layout.extent(root.shape, root.strides), (math.prod(view.shape),)
        places = compute.reshape(backend.count_up(size).view(*view), flat)
        memory = backend.scatter_add(compute.reshape(grad, flat), 0, places, size)
    else:
        memory = compute.write(_memory(root, grad), 0)
        compute.write(memory.view(*view), grad)
    return (memory.view(*root),)


def _write_rule(root: Place, part: Place, grad: Array, needs: Sequence[bool]) -> tuple[Array | None, Array]:
    if root == part:
        return None, grad
    memory = _memory(root, grad)
    whole = compute.write(memory.view(*root), grad)
    written = compute.copy(memory.view(*part))
    compute.write(memory.view(*part), 0)
    return whole, written
