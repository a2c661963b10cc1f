"""Averaging gradients over ranks, in buckets that are sent while the backward pass goes on.

Buckets are cut from the parameters in reverse, which is about the order in which gradients appear, and are always sent
in that order. One that lacks a gradient is sent when the pass ends, with zeros, and holds back those behind it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hangsafe._base import capturing
from hangsafe._device import compute, layout
from hangsafe._device.array import Array
from hangsafe._tensor import backward
from hangsafe._tensor.tensor import Tensor
from hangsafe.dist import world
from hangsafe.dist.calls import Finish

_ALIGNMENT = 8  # elements, for vector loads
_FIRST_BUCKET_BYTES = 1 << 20  # small, because nothing is left to overlap the first layers' gradients


class Bucket:
    """Where tensors of one type and device lie in a vector. A flag for each follows them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._offsets = [0]
        for tensor in tensors:
            self._offsets.append(self._offsets[-1] + math.ceil(tensor.numel() / _ALIGNMENT) * _ALIGNMENT)

    def new_vector(self) -> Array:
        """Zeros, so that the gaps never hold a NaN."""
        first = self.tensors[0]._array
        return compute.full(first.backend, (self._offsets[-1] + len(self.tensors),), 0, first.dtype)

    def parts(self, vector: Array) -> list[Array]:
        arrays = [tensor._array for tensor in self.tensors]
        return [
            vector.view(x.shape, layout.dense_like(x.shape, x.strides), offset)
            for x, offset in zip(arrays, self._offsets, strict=False)
        ]

    def flags(self, vector: Array) -> Array:
        return compute.narrow(vector, 0, self._offsets[-1], len(self.tensors))


def cut(tensors: Sequence[Tensor], most_bytes: float) -> list[Bucket]:
    """Ordered by their first tensor."""
    groups: list[list[Tensor]] = []
    filling: dict[object, list[Tensor]] = {}
    filled: dict[object, int] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if kind not in filling:
            groups.append(filling.setdefault(kind, []))
            filled[kind] = 0
        filling[kind].append(tensor)
        filled[kind] += tensor.numel() * tensor.element_size()
        if filled[kind] >= (min(most_bytes, _FIRST_BUCKET_BYTES) if len(groups) == 1 else most_bytes):
            del filling[kind]
    return [Bucket(group) for group in groups]


def broadcast(buckets: Sequence[Bucket]) -> None:
    """Gives every rank the values of rank 0."""
    ranks = world.get()
    for bucket in buckets:
        vector = bucket.new_vector()
        pairs = list(zip(bucket.tensors, bucket.parts(vector), strict=True))
        for tensor, part in pairs:
            tensor._guard()
            if ranks.rank == 0:
                compute.write(part, tensor._array)
        ranks.broadcast(vector, 0)
        if ranks.rank != 0:
            for tensor, part in pairs:
                compute.write(tensor._array, part)


class Round:
    """The averaging of one backward pass. It starts when the pass reaches the model's output or a parameter."""

    def __init__(self, buckets: Sequence[Bucket], buffers: Sequence[Bucket], overlaps: bool) -> None:
        self._buckets = buckets
        self._buffers = buffers
        self._overlaps = overlaps
        self._has_begun = False
        self._bucket_of = {id(leaf): number for number, bucket in enumerate(buckets) for leaf in bucket.tensors}
        self._missing = [{id(leaf) for leaf in bucket.tensors} for bucket in buckets]
        self._fresh: set[int] = set()  # leaves whose gradient this pass made, so that nobody else holds it
        self._sent: list[tuple[Array, Finish]] = []
        self.is_over = False
        self._hook(True)

    def _hook(self, is_on: bool) -> None:
        for bucket in self._buckets:
            for leaf in bucket.tensors:
                leaf._on_gradient = self._on_gradient if is_on else None

    def cancel(self) -> None:
        self.is_over = True
        self._hook(False)

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            backward.after_backward(self._finish)

    def _on_gradient(self, leaf: Tensor) -> None:
        self.begin()
        number = self._bucket_of[id(leaf)]
        if number < len(self._sent):
            raise RuntimeError(
                "DistributedDataParallel: a parameter got a second gradient after its first was sent to the ranks. "
                "A backward pass that runs inside another must not reach the same parameter"
            )
        if id(leaf) not in backward.running().accumulated:
            self._fresh.add(id(leaf))
        self._missing[number].discard(id(leaf))
        while self._overlaps and len(self._sent) < len(self._buckets) and not self._missing[len(self._sent)]:
            self._send_next()

    def _send_next(self) -> None:
        ranks, bucket = world.get(), self._buckets[len(self._sent)]
        vector = bucket.new_vector()
        flags = compute.write(bucket.flags(vector), 1)
        for position, (leaf, part) in enumerate(zip(bucket.tensors, bucket.parts(vector), strict=True)):
            if leaf.grad is None:
                compute.write(compute.narrow(flags, 0, position, 1), 0)
            else:  # divided first, so that a 16-bit sum cannot overflow
                part.backend.map("div", (leaf.grad._array, ranks.size), part.shape, part.dtype, part)
        self._sent.append((vector, ranks.start_sum(vector)))

    def _finish(self) -> None:
        self.cancel()
        while len(self._sent) < len(self._buckets):
            self._send_next()
        sent, self._sent = self._sent, []
        for bucket, (vector, finish) in zip(self._buckets, sent, strict=True):
            finish()
            self._unpack(bucket, vector)
        broadcast(self._buffers)

    def _unpack(self, bucket: Bucket, vector: Array) -> None:
        """A parameter that no rank used keeps no gradient. A captured step cannot ask, and gives it zeros."""
        used = [True] * len(bucket.tensors)
        can_ask = capturing.thread.step is None or vector.backend.type == "cpu"
        if can_ask and any(leaf.grad is None for leaf in bucket.tensors):
            used = list(vector.backend.to_host(bucket.flags(vector), "an unused parameter") != 0)
        for leaf, part, is_used in zip(bucket.tensors, bucket.parts(vector), used, strict=True):
            if leaf.grad is not None and id(leaf) not in self._fresh:
                compute.write(leaf.grad._array, part)
            elif is_used:
                capturing.assign(leaf, "_grad", Tensor(part))
