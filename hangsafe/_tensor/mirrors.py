"""Copies that stand for views.

Images and convolution weights are channels-last here and row-major in PyTorch, so `flatten` must copy what PyTorch
would view. Such a copy is kept in step with its source: a write to it is passed on at once, and it is made again when
it is read after a write to the source.
"""

from __future__ import annotations

import weakref
from functools import lru_cache
from typing import cast

from hangsafe._device import compute, layout
from hangsafe._device.array import Array, Storage
from hangsafe._device.layout import Shape
from hangsafe._tensor import views
from hangsafe._tensor.aliasing import Family, aliases_of, family_of, tensors_on
from hangsafe._tensor.graph import Node
from hangsafe._tensor.tensor import Tensor
from hangsafe._tensor.views import Place


class Mirror:
    """Kept by the copy's storage. It holds nothing alive, and does nothing once either side has no tensors left."""

    def __init__(self, source: Tensor, copy: Tensor) -> None:
        x, y = source._array, copy._array
        self.source = _Side(source, Place.of(x))
        self.copy = _Side(copy, Place(x.shape, layout.row_major(x.shape), y.offset))
        self._is_passing_on = False
        x.storage.launch_before_overwrite(self)

    def launch(self) -> None:
        """The source is about to be overwritten."""
        source, copy = self.source.array(), self.copy.array()
        if source is not None and copy is not None and not self._is_passing_on:
            copy.storage.put_off(lambda: self._copy_again(source))

    def _copy_again(self, source: Array) -> None:
        if (copy := self.copy.array()) is not None:
            compute.write(copy, source)
            source.storage.launch_before_overwrite(self)

    def pass_on(self, with_history: bool) -> None:
        """The copy has been overwritten."""
        source, copy = self.source.array(), self.copy.array()
        if source is None or copy is None:
            return
        self._is_passing_on = True
        try:
            compute.write(source, copy)
        finally:
            self._is_passing_on = False
            source.storage.launch_before_overwrite(self)
        family, own = self.source.family(), self.copy.family()
        if with_history and family is not None and own is not None:
            views.record_write(family, source, views.view_node(own.array, views.root_edge(own), copy))
            share_history(family, but=self)
        if (outer := mirror_of(source)) is not None:
            outer.pass_on(with_history)

    def take_history(self, family: Family) -> None:
        source, own = self.source.array(), self.copy.family()
        if source is None or own is None:
            return
        node, shape = views.view_node(family.array, views.root_edge(family), source), source.shape
        if node is not None:
            node = Node("reshape", own.array, [node], lambda grad, needs: (compute.reshape(grad, shape),), ())
        views.set_history(own, node)


class _Side:
    def __init__(self, tensor: Tensor, place: Place) -> None:
        self.place = place
        self.dtype = tensor.dtype
        self.storage: weakref.ref[Storage] = weakref.ref(tensor._array.storage)
        self.family = weakref.ref(family_of(tensor))

    def array(self) -> Array | None:
        storage = self.storage()
        for tensor in [] if storage is None else tensors_on(storage):
            if tensor.dtype is self.dtype:
                return self.place.beside(tensor._array)
        return None


def note_false_view(base: Tensor, copy: Tensor, always: bool = True) -> Tensor:
    """Ties a reshaped copy to its base: `always`, or else if PyTorch would have made a view."""
    x = base._array
    first = (x.storage.aliases and x.storage.aliases.first) or (x.shape, x.strides)
    if always or _is_view_in_pytorch(*first, x.shape, x.strides, copy._array.shape):
        aliases_of(x.storage).add(base)
        aliases = aliases_of(copy._array.storage)
        aliases.add(copy)
        aliases.mirror = Mirror(base, copy)
        family, own = family_of(base), family_of(copy)
        others = [mirror for reference in family.copies if (mirror := reference()) and mirror.copy.family()]
        family.copies = [weakref.ref(mirror) for mirror in (*others, aliases.mirror)]
        if others:  # two copies reach each other only through their source
            own.source = cast(Family, others[0].copy.family()).source = base
        if copy._requires_grad:
            own.node = copy._node
            if family.root() is base:
                family.node = base._node
    return copy


@lru_cache(maxsize=4096)
def _is_view_in_pytorch(whole: Shape, steps: Shape, shape: Shape, strides: Shape, target: Shape) -> bool:
    """Supposes that a channels-last storage, of shape `whole` and strides `steps`, would be row-major there."""
    if len(whole) < 4 or not layout.same_layout(whole, steps, layout.channels_last(whole)):
        return False
    axes = [
        (step, theirs) for size, step, theirs in zip(whole, steps, layout.row_major(whole), strict=True) if size > 1
    ]
    supposed = []
    for stride in strides:
        step, theirs = max((axis for axis in axes if axis[0] <= stride), default=(1, 0))
        supposed.append(stride // step * theirs)
    return compute.strides_after_reshape(shape, tuple(supposed), target) is not None


def mirror_of(x: Array) -> Mirror | None:
    """What ties this array to a source that is still alive."""
    mirror = x.storage.aliases and x.storage.aliases.mirror
    return mirror if mirror is not None and mirror.source.array() is not None else None


def check_writable(op: str, x: Array, with_history: bool = False) -> None:
    """Raises if a write to `x` could not be passed on."""
    if (mirror := mirror_of(x)) is not None:
        if layout.may_overlap(*mirror.source.place[:2]):
            raise RuntimeError(f"{op}: got a view of an expanded tensor, whose elements share memory. Use a .clone().")
        if with_history and (family := mirror.source.family()) is not None:
            views.check_recordable(op, family)


def pass_on(x: Array, with_history: bool = False) -> None:
    """Call it after a write that the user asked for."""
    if x.storage.aliases is not None and x.storage.aliases.mirror is not None:
        x.storage.aliases.mirror.pass_on(with_history)


def share_history(family: Family, but: Mirror | None = None) -> None:
    """Gives the copies that stand for views of this family its new history."""
    for reference in family.copies:
        if (mirror := reference()) is not None and mirror is not but:
            mirror.take_history(family)
