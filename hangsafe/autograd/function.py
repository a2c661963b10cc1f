"""Ops that users define, with a backward of their own."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hangsafe._device import compute
from hangsafe._device.array import Array
from hangsafe._tensor import mirrors, views
from hangsafe._tensor.aliasing import aliases_of, note_shared, note_view
from hangsafe._tensor.backward import private
from hangsafe._tensor.graph import Edge, Node, edges_of
from hangsafe._tensor.modes import no_grad
from hangsafe._tensor.tensor import Tensor

_Backward = TypeVar("_Backward", bound=Callable[..., Any])


class Context:
    """Carries values from `forward` to `backward`. Other attributes may be set freely."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(
                    f"save_for_backward: got {type(tensor).__name__}, expected tensors. Set other values on ctx."
                )
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._constant = outputs

    def mark_dirty(self, *inputs: Tensor) -> None:
        """Names the inputs that `forward` has overwritten, and returns."""
        self._dirty = inputs

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None and not zeros for an output that has no gradient."""
        self._materializes = value


FunctionCtx = Context


class Function:
    """Subclass this with static `forward(ctx, *inputs)` and `backward(ctx, *gradients)`, and call `apply`.

    With a static `setup_context(ctx, inputs, output)`, `forward` takes no `ctx`.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("Function: a subclass must define a static forward(ctx, ...)")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("Function: a subclass must define a static backward(ctx, ...) to have a gradient")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        setup_context = getattr(cls, "setup_context", None)
        if kwargs or setup_context is not None:
            lead = () if setup_context is not None else (None,)
            bound = inspect.signature(cls.forward).bind(*lead, *args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[len(lead) :], bound.kwargs
        inputs = [arg if isinstance(arg, Tensor) else None for arg in args]
        versions = [None if tensor is None else tensor._array.storage.version for tensor in inputs]
        edges = edges_of(inputs)
        ctx = Context(tuple(edge is not None for edge in edges or [None] * len(args)))
        with no_grad():
            if setup_context is None:
                returned = cls.forward(ctx, *args, **kwargs)
            else:
                returned = cls.forward(*args, **kwargs)
                setup_context(ctx, args, returned)
        if edges is None:
            return returned
        dirty, ctx._dirty = {id(tensor) for tensor in ctx._dirty}, ()
        for tensor, edge, version in zip(inputs, edges, versions, strict=True):
            if tensor is None or edge is None or tensor._array.storage.version == version:
                continue
            if id(tensor) not in dirty or edge is tensor:
                raise RuntimeError(
                    f"{cls.__name__}: forward modified an input that needs a gradient. Modify a clone, or if it is "
                    "not a leaf, pass it to ctx.mark_dirty."
                )
        values = returned if isinstance(returned, tuple) else (returned,)
        outputs = [
            _written(cls.__name__, value, output) if id(value) in dirty else output
            for value, output in zip(values, _record(cls, ctx, inputs, edges, values, dirty), strict=True)
        ]
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def once_differentiable(backward: _Backward) -> _Backward:
    """Every backward here is."""
    return backward


def _written(name: str, input: Tensor, output: Tensor) -> Tensor:
    if input._family is not None:
        views.check_recordable(name, input._family)
        views.record_write(input._family, input._array, output._node)
        mirrors.share_history(input._family)
    input._set_history(output._node)
    return input


def _record(
    function: type[Function],
    ctx: Context,
    inputs: Sequence[Tensor | None],
    edges: Sequence[Edge],
    returned: tuple,
    dirty: set[int],
) -> tuple[Any, ...]:
    """Gives each output a node that passes its gradient, labelled with its position, to one node for the whole op."""
    saved = [None if tensor is None else tensor._array for tensor in ctx.saved_tensors]
    constant, ctx._constant, ctx.saved_tensors = ctx._constant, (), ()
    rule = functools.partial(_backward, function, ctx, list(map(_kind, inputs)), list(map(_kind, returned)))
    node, outputs = None, list(returned)
    for position, value in enumerate(returned):
        if not isinstance(value, Tensor) or not value.is_floating_point() or any(value is each for each in constant):
            continue
        if node is None:
            node = Node(function.__name__, value._array, edges, rule, saved)
            node.terms = sys.maxsize
        output = outputs[position] = note_shared(value, Tensor(value._array))
        for tensor in () if id(value) in dirty else inputs:
            if tensor is not None and tensor._array.storage is value._array.storage:
                note_view(tensor, output, own_backward=True)
        output._node = Node(function.__name__, value._array, [node], functools.partial(_label, position), ())
        output._requires_grad = True
    return tuple(outputs)


def _kind(value: object) -> Any:
    """What a gradient for this value must be like."""
    return (value._array.backend, value._array.shape, value.dtype) if isinstance(value, Tensor) else None


def _label(position: int, grad: Array, needs: Sequence[bool]) -> list[tuple[int, Array]]:
    return [(position, grad)]


def _backward(
    function: type[Function],
    ctx: Context,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    labelled: list[tuple[int, Array]],
    needs: Sequence[bool],
    *saved: Array | None,
) -> list[Array | None]:
    given = dict(labelled)
    grads: list[Tensor | None] = []
    for position, kind in enumerate(outputs):
        if position in given:
            grads.append(Tensor(private(given[position])))
        else:
            wanted = kind is not None and ctx._materializes
            grads.append(Tensor(compute.full(kind[0], kind[1], 0, kind[2])) if wanted else None)
    ctx.saved_tensors = tuple(None if array is None else Tensor(array) for array in saved)
    try:
        with no_grad():
            returned = function.backward(ctx, *grads)
    finally:
        ctx.saved_tensors = ()
    returned = returned if isinstance(returned, tuple | list) else (returned,)
    name = f"{function.__name__}.backward"
    if len(returned) < len(inputs) or any(extra is not None for extra in returned[len(inputs) :]):
        raise RuntimeError(f"{name}: got {len(returned)} gradients, expected {len(inputs)}, one for each input")
    return [
        _checked(name, position, returned[position], kind) if needs[position] else None
        for position, kind in enumerate(inputs)
    ]


def _checked(name: str, position: int, grad: object, kind: Any) -> Array | None:
    if grad is None:
        return None
    if not isinstance(grad, Tensor):
        raise TypeError(f"{name}: got {type(grad).__name__} for input {position}, expected a Tensor or None")
    backend, shape, _ = kind
    array = grad._array
    if array.backend is not backend or not compute.broadcasts_to(shape, array.shape):
        raise ValueError(
            f"{name}: got {grad._describe()} for input {position}, expected shape {shape} on {backend.type}"
        )
    aliases_of(array.storage)  # the user may have kept it
    return array
