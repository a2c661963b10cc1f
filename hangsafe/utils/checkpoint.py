"""Activation checkpointing: a part of the forward pass keeps nothing, and is run again in the backward pass."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hangsafe._base import trees
from hangsafe._device import draws
from hangsafe._device.array import Array
from hangsafe._tensor import backward, modes
from hangsafe._tensor.aliasing import aliases_of, note_shared
from hangsafe._tensor.graph import Node, next_order
from hangsafe._tensor.tensor import Tensor

__all__ = ["checkpoint", "checkpoint_sequential"]


def checkpoint(
    function: Callable[..., Any],
    /,
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`. It always behaves as PyTorch's does with `use_reentrant=False`."""
    if "context_fn" in kwargs:
        raise NotImplementedError("checkpoint: context_fn is not supported. Checkpoint a smaller part instead.")
    if not modes.is_grad_enabled():
        return function(*args, **kwargs)
    leaves, structure = trees.flatten((args, kwargs))
    part = _Part(function, structure, preserve_rng_state)
    inputs = [_stand_in(leaf) for leaf in leaves]
    versions = [(x._array.storage, x._array.storage.version) for x in inputs if isinstance(x, Tensor)]
    outputs, structure, tracked, since = part.run(leaves)
    if not tracked:
        return trees.unflatten(structure, outputs)

    # The part's own graph is dropped, once it has shown what the part reads: arguments, parameters or anything else.
    ends = {id(end): end for end in backward.reach([output._node for output in tracked], since)[1]}
    edges = list(ends.values())
    joint = Node("checkpoint", tracked[0]._array, edges, functools.partial(part.backward, edges), (inputs,))
    joint.terms, joint.versions = sys.maxsize, versions
    replaced = {}
    for position, output in enumerate(tracked):
        new = replaced[id(output)] = note_shared(output, Tensor(output._array))
        new._set_history(Node("checkpoint", output._array, [joint], functools.partial(_label, position), ()))
    part.shapes = [output.shape for output in tracked]
    return trees.unflatten(structure, [replaced.get(id(output), output) for output in outputs])


def _stand_in(value: Any) -> Any:
    """A tensor as it is now, since an in-place op may rebind it later."""
    if not isinstance(value, Tensor):
        return value
    value._guard()
    if value.grad_fn is None and value._requires_grad:
        return value
    twin = Tensor(value._array)
    twin._set_history(value._node)
    return twin


def _label(position: int, grad: Array, needs: Sequence[bool]) -> list[tuple[int, Array]]:
    return [(position, grad)]


class _Part:
    def __init__(self, function: Callable[..., Any], structure: trees.Structure, repeats_draws: bool) -> None:
        self._function, self._structure = function, structure
        self._modes = modes.current()
        self._draws: list[Any] | None = [] if repeats_draws else None
        self.shapes: list[Any] = []

    def run(self, leaves: list[Any]) -> tuple[list[Any], trees.Structure, list[Tensor], int]:
        """The outputs, their structure, those whose history starts here, and the order that it starts at."""
        args, kwargs = trees.unflatten(self._structure, leaves)
        since = next_order()
        with (
            modes.applied(self._modes),
            contextlib.nullcontext() if self._draws is None else draws.kept_in(self._draws),
        ):
            outputs, structure = trees.flatten(self._function(*args, **kwargs))
        tensors = dict.fromkeys(output for output in outputs if isinstance(output, Tensor))
        return outputs, structure, [x for x in tensors if x.grad_fn is not None and x.grad_fn.order > since], since

    def backward(
        self, edges: Sequence[Any], labelled: list[tuple[int, Array]], needs: Sequence[bool], inputs: list[Any]
    ) -> list[Array | None]:
        _, _, tracked, since = self.run([_stand_in(value) for value in inputs])
        ends = backward.reach([output._node for output in tracked], since)[1]
        if [output.shape for output in tracked] != self.shapes or not set(map(id, edges)) <= set(map(id, ends)):
            raise RuntimeError(
                "checkpoint: the function did something else when it was run again. Between the forward and the "
                "backward pass, nothing that it reads may change."
            )
        for _, grad in labelled:
            aliases_of(grad.storage)
        wanted = [edge for edge, needed in zip(edges, needs, strict=True) if needed]
        found = iter(backward.gradients([(tracked[place], grad) for place, grad in labelled], wanted, False, since))
        return [next(found) if needed else None for needed in needs]


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
) -> Any:
    """Calls the functions in turn, as `segments` parts. The last part keeps its activations."""
    functions = list(functions)
    if not 1 <= segments <= len(functions):
        raise ValueError(f"checkpoint_sequential: got segments={segments}, expected 1 to {len(functions)}")

    def run(part: Sequence[Callable[[Any], Any]], value: Any) -> Any:
        for function in part:
            value = function(value)
        return value

    size = len(functions) // segments
    for start in range(0, size * (segments - 1), size):
        input = checkpoint(run, functions[start : start + size], input, preserve_rng_state=preserve_rng_state)
    return run(functions[size * (segments - 1) :], input)
