"""Data parallelism across processes."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hangsafe._base import trees
from hangsafe._base.checks import keywords, type_name
from hangsafe._device import backends, dtypes, layout
from hangsafe._device.array import Array
from hangsafe._device.interface import Backend
from hangsafe._tensor import modes
from hangsafe._tensor.aliasing import note_view
from hangsafe._tensor.graph import result
from hangsafe._tensor.tensor import Tensor
from hangsafe.dist import world
from hangsafe.dist.errors import DistError, by_rank
from hangsafe.nn.module import Module
from hangsafe.nn.parallel import buckets
from hangsafe.nn.parallel.replicas import moved
from hangsafe.nn.parallel.sync_norm import SyncBatchNorm


class DistributedDataParallel(Module):
    """Starts every rank from rank 0's weights, and averages the gradients over the ranks in each backward pass."""

    @keywords
    def __init__(
        self,
        module: Module,
        device_ids: Sequence[str | int | backends.device] | None = None,
        output_device: backends.DeviceLike = None,
        *,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float = 25,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
    ) -> None:
        """`find_unused_parameters` and `gradient_as_bucket_view` change nothing: both always hold."""
        if not isinstance(module, Module):
            raise TypeError(f"DistributedDataParallel: got {type_name(module)}, expected a hangsafe Module")
        if not isinstance(bucket_cap_mb, (int, float)) or not bucket_cap_mb > 0:
            raise ValueError(
                f"DistributedDataParallel: got bucket_cap_mb={bucket_cap_mb!r}, expected a positive number"
            )
        if device_ids is not None and (not isinstance(device_ids, (list, tuple)) or len(device_ids) != 1):
            raise ValueError(f"DistributedDataParallel: got device_ids={device_ids!r}, expected a list of one device")
        self.module = module
        self.device_ids = device_ids and [backends.device(device_ids[0])]
        self.output_device = None if output_device is None else backends.device(output_device)
        self.broadcast_buffers = broadcast_buffers
        self.require_backward_grad_sync = True
        self._reducer = _Reducer(module, bucket_cap_mb * 2**20, broadcast_buffers)
        tensors = [*module.parameters(), *module.buffers()]
        if self.device_ids and tensors and tensors[0]._array.backend is not backends.get(self.device_ids[0]):
            raise ValueError(
                f"DistributedDataParallel: got a module on {tensors[0].device}, expected it on {self.device_ids[0]}"
            )
        if world.get().size > 1:
            options = f"bucket_cap_mb={float(bucket_cap_mb)}, broadcast_buffers={bool(broadcast_buffers)}"
            _check_same([*_describe(module), options], tensors[0]._array.backend if tensors else None)
            buckets.broadcast(buckets.cut(tensors, self._reducer.most_bytes))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of the forward passes made inside add up on each rank, until a backward pass of one outside."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            args, kwargs = _moved_tree((args, kwargs), self.device_ids[0])
        output = self.module(*args, **kwargs)
        if self.output_device is not None:
            output = _moved_tree(output, self.output_device)
        if world.size() == 1 or not modes.is_grad_enabled():
            return output
        self._reducer.cancel()
        if not self.require_backward_grad_sync:
            return output
        self._reducer.prepare()
        outputs, structure = trees.flatten(output)
        return trees.unflatten(structure, [self._reducer.watched(each) for each in outputs])


class _Reducer:
    """Not attributes of the module, where each change would have a captured step captured anew."""

    def __init__(self, module: Module, most_bytes: float, shares_buffers: bool) -> None:
        self.most_bytes = most_bytes
        self._module = module
        self._shares_buffers = shares_buffers
        self._round: buckets.Round | None = None

    def cancel(self) -> None:
        if self._round is not None:
            self._round.cancel()
            self._round = None

    def prepare(self) -> buckets.Round:
        """Cuts the buckets afresh, so that freezing, thawing and casting need no new wrapper."""
        if self._round is None or self._round.is_over:
            trained: dict[int, Tensor] = {}
            changing: dict[int, Tensor] = {}
            overlaps = True
            for module in self._module.modules():
                trained.update((id(leaf), leaf) for leaf in module.parameters(recurse=False) if leaf.requires_grad)
                if isinstance(module, SyncBatchNorm):
                    # Its collectives come in the middle of the pass. A rank with an unused parameter would send a
                    # bucket after one of them, where the other ranks sent it before.
                    overlaps = overlaps and not module.training
                elif self._shares_buffers and module._writes_buffers_in_replicas():
                    changing.update((id(buffer), buffer) for buffer in module.buffers(recurse=False))
            gradients = buckets.cut(list(trained.values()), self.most_bytes)[::-1]
            self._round = buckets.Round(gradients, buckets.cut(list(changing.values()), self.most_bytes), overlaps)
        return self._round

    def watched(self, output: Any) -> Any:
        """The same output, whose gradient starts the averaging even if it then reaches no parameter."""
        if not isinstance(output, Tensor) or not output.requires_grad:
            return output

        def rule(grad: Array, needs: Sequence[bool]) -> tuple[Array]:
            self.prepare().begin()
            return (grad,)

        return note_view(output, result("DistributedDataParallel", output._array, (output,), rule), own_backward=True)


def _moved_tree(tree: Any, device: backends.DeviceLike) -> Any:
    leaves, structure = trees.flatten(tree)
    return trees.unflatten(structure, [moved(leaf, backends.get(device)) for leaf in leaves])


def _describe(module: Module) -> list[str]:
    lines = []
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        x = tensor._array
        order = [axis for axis in layout.axis_order(layout.dense_like(x.shape, x.strides)) if x.shape[axis] > 1]
        stored = "" if order == sorted(order) else f" with axes stored as {order}"
        trained = ", trained" if tensor.requires_grad else ""
        lines.append(f"{name} is {x.dtype.name} {x.shape}{stored} on {x.backend.type}{trained}")
    synced = sum(isinstance(each, SyncBatchNorm) for each in module.modules())
    return [*lines, "no more tensors", f"{synced} SyncBatchNorm layers"]


def _check_same(lines: list[str], likely: Backend | None) -> None:
    """Raises on every rank, with the first line in which they differ."""
    ranks = world.get()
    backend = ranks.control_backend(likely)

    def gather(data: bytes) -> list[bytes]:
        gathered = ranks.all_gather(backend.from_host(np.frombuffer(data, np.uint8), dtypes.uint8))
        return [row.tobytes() for row in backend.to_host(gathered, "DistributedDataParallel")]

    text = "\n".join(lines).encode(errors="replace")
    summaries = gather(len(text).to_bytes(8, "little") + hashlib.sha256(text).digest())
    if len(set(summaries)) == 1:
        return
    longest = max(int.from_bytes(summary[:8], "little") for summary in summaries)
    texts = [each.rstrip(b"\0").decode().split("\n") for each in gather(text.ljust(longest, b"\0"))]
    first = next(row for row in itertools.zip_longest(*texts, fillvalue="nothing") if len(set(row)) > 1)
    raise DistError(f"DistributedDataParallel: the ranks have different models. First, on {by_rank(first)}")
