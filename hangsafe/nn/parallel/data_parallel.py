"""Data parallelism in one process: the whole of a call is one node of the caller's autograd graph."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from hangsafe._base import capturing, trees
from hangsafe._base.checks import keywords, type_name
from hangsafe._device import backends, compute
from hangsafe._device.array import Array
from hangsafe._device.interface import Backend
from hangsafe._tensor import backward, modes
from hangsafe._tensor.aliasing import aliases_of
from hangsafe._tensor.graph import Node, edges_of
from hangsafe._tensor.ops import shapes
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn.module import Module
from hangsafe.nn.parallel.replicas import Copy, move, moved
from hangsafe.nn.parallel.threads import Team


class DataParallel(Module):
    """Splits each batch among replicas of `module`, which run on a thread each. Several may share a device."""

    @keywords
    def __init__(
        self,
        module: Module,
        device_ids: Sequence[backends.DeviceLike] | None = None,
        output_device: backends.DeviceLike = None,
        dim: int = 0,
    ) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"DataParallel: got {type_name(module)}, expected a hangsafe Module")
        if device_ids is None:
            from hangsafe import cuda

            device_ids = list(range(cuda.device_count())) or ["cpu"]
        if isinstance(device_ids, (str, int, backends.device)) or not len(device_ids):
            raise ValueError(
                f"DataParallel: got device_ids={device_ids!r}, expected a device for each replica, such as [0, 1] or "
                '["cpu"] * 4'
            )
        self.module = module
        self.device_ids = [backends.device_of(backends.get(device)) for device in device_ids]
        self.output_device = self.device_ids[0] if output_device is None else backends.device(output_device)
        self.dim = dim
        if len(self.device_ids) == 1:
            module.to(self.device_ids[0])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        devices = [backends.get(device) for device in self.device_ids]
        self._check_home(devices[0])
        if len(devices) > 1:
            capturing.refuse("nn.DataParallel", "use DistributedDataParallel, with a process for each GPU")
        leaves, structure = trees.flatten((args, kwargs))
        shares = self._split(leaves)
        if len(shares) == 1:
            args, kwargs = trees.unflatten(structure, [moved(leaf, devices[0]) for leaf in shares[0]])
            outputs, structure = trees.flatten(self.module(*args, **kwargs))
            return trees.unflatten(structure, [moved(leaf, backends.get(self.output_device)) for leaf in outputs])

        copies = [Copy(self.module, device, not index) for index, device in enumerate(devices[: len(shares)])]
        inputs = [
            [copy.stand_in(leaf) if isinstance(leaf, Tensor) else leaf for leaf in share]
            for copy, share in zip(copies, shares, strict=True)
        ]

        def run(index: int) -> tuple[list[Any], trees.Structure]:
            args, kwargs = trees.unflatten(structure, inputs[index])
            outputs, layout = trees.flatten(copies[index].module(*args, **kwargs))
            for output in outputs:
                if isinstance(output, Tensor):
                    _ = output._array  # a deferred op belongs on this replica's stream
            return outputs, layout

        returned = Team(len(copies), "forward").run(run)
        for index, (_, layout) in enumerate(returned):
            if layout != returned[0][1]:
                raise ValueError(f"DataParallel: replicas 0 and {index} returned different tuples, lists or dicts")
        outputs = _attach(copies, [outputs for outputs, _ in returned], backends.get(self.output_device))
        return trees.unflatten(returned[0][1], [self._join(parts) for parts in zip(*outputs, strict=True)])

    def _check_home(self, home: Backend) -> None:
        name, first = next(self.module.named_parameters(), ("", None))
        if first is not None and first._array.backend is not home:
            raise ValueError(
                f"DataParallel: got {name} on {first.device}, expected the module on {home}, the first of device_ids: "
                f'call .to("{home}")'
            )

    def _split(self, leaves: list[Any]) -> list[list[Any]]:
        """Each replica's arguments. A batch too small to go round leaves the last replicas out."""
        batches = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
        if not batches or len(self.device_ids) == 1:
            return [leaves]
        parts = {id(batch): shapes.chunk(batch, len(self.device_ids), self.dim) for batch in batches}
        counts = {len(chunks) for chunks in parts.values()}
        if len(counts) > 1:
            found = " and ".join(dict.fromkeys(str(batch.shape) for batch in batches))
            raise ValueError(f"DataParallel: got shapes {found}, expected the same batch size along dim {self.dim}")
        return [[parts[id(x)][index] if id(x) in parts else x for x in leaves] for index in range(counts.pop())]

    def _join(self, parts: Sequence[Any]) -> Any:
        if all(isinstance(part, Tensor) for part in parts):
            return shapes.cat(parts, self.dim) if parts[0].ndim else shapes.stack(parts)
        if all(part is None for part in parts):
            return None
        kinds = " and ".join(dict.fromkeys(type(part).__name__ for part in parts))
        raise TypeError(
            f"DataParallel: the replicas returned {kinds}, expected tensors or None, alone or in tuples, lists or dicts"
        )


def _attach(copies: list[Copy], outputs: list[list[Any]], backend: Backend) -> list[list[Any]]:
    """The replicas' outputs on one device, with a history that leads through one node to the originals."""
    originals = list({id(original): original for copy in copies for original, _ in copy.leaves}.values())
    edges = edges_of(originals) or []
    rule = functools.partial(_backward, {id(original): position for position, original in enumerate(originals)})
    homes = [original._array.backend for original in originals]
    joint = None
    attached: list[list[Any]] = []
    for index, returned in enumerate(outputs):
        attached.append([])
        for position, output in enumerate(returned):
            if isinstance(output, Tensor):
                inner, output = output, Tensor(move(output._array, backend))
                if inner._requires_grad and modes.is_grad_enabled():
                    if joint is None:
                        saved = [copy.leaves for copy in copies], outputs, homes
                        joint = Node("DataParallel", output._array, edges, rule, saved)
                        joint.terms = sys.maxsize
                    label = functools.partial(_label, index, position)
                    output._node = Node("DataParallel", output._array, [joint], label, ())
                    output._requires_grad = True
            attached[-1].append(output)
    return attached


def _label(index: int, position: int, grad: Array, needs: Sequence[bool]) -> list[tuple[int, int, Array]]:
    return [(index, position, grad)]


def _backward(
    positions: dict[int, int],
    labelled: list[tuple[int, int, Array]],
    needs: Sequence[bool],
    leaves: list[list[tuple[Tensor, Tensor]]],
    outputs: list[list[Any]],
    homes: list[Backend],
) -> list[Array | None]:
    retain = backward.running().retain
    seeds: list[list[tuple[Tensor, Array]]] = [[] for _ in outputs]
    for index, position, grad in labelled:
        output = outputs[index][position]
        aliases_of(grad.storage)  # the replicas' parts are views of one gradient
        seeds[index].append((output, move(grad, output._array.backend)))

    def run(index: int) -> list[tuple[Tensor, Array]]:
        found: list[tuple[Tensor, Array]] = []
        backward.backward_from(seeds[index], retain, lambda leaf, grad: found.append((leaf, grad)))
        return found

    totals: list[Array | None] = [None] * len(homes)
    for own, found in zip(leaves, Team(len(outputs), "backward").run(run), strict=True):
        position_of = {id(leaf): positions[id(original)] for original, leaf in own}
        while found:  # in a fixed order, so that sums are repeatable, and each term is freed once it is added
            leaf, grad = found.pop()
            if id(leaf) not in position_of:
                backward.deliver(leaf, grad)  # the module reached it by a closure or a global
                continue
            position = position_of[id(leaf)]
            grad, total = move(grad, homes[position]), totals[position]
            totals[position] = grad if total is None else compute.map("add", total, grad)
    return totals
