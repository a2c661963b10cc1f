"""`hs.capture`: run a step, capture it, then replay it."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

from hangsafe import _native
from hangsafe._base import capturing, settings, trees
from hangsafe._base.capturing import CapturedStep, CaptureError
from hangsafe._device.array import Array
from hangsafe._device.layout import dense_like
from hangsafe._tensor import modes
from hangsafe._tensor.tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_GRAPHS = 8  # for each step and thread; each holds a step's worth of memory
_MOST_REHEARSALS = 32
_PATIENCE = 50  # calls in a row with no replay, before saying so


def capture(step: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """On a GPU, replays `step` as one CUDA graph once it has run with the same shapes and modes. On a CPU, runs it."""
    if not callable(step):
        raise TypeError(f"capture: got {type(step).__name__}, expected a function")
    threads = threading.local()

    @functools.wraps(step)
    def captured(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        if capturing.thread.step is not None or not settings.current().capture:
            return step(*args, **kwargs)
        if not hasattr(threads, "history"):
            threads.history = _History(step)
        return threads.history.call(*trees.flatten((args, kwargs)))

    return captured


class _Conditions:
    """When a run of the step would launch the same ops again."""

    def __init__(self, key: Hashable, run: CapturedStep, arguments: Iterable[object]) -> None:
        """The key already describes the `arguments`."""
        self.key = key
        self.gpu = run.gpu
        gradients = [getattr(owner, name) for owner, name, _ in run.assigned.values() if name == "_grad"]
        self.room = run.gpu.queue().outside.pool.take_swing(each.nbytes for each in gradients if each is not None)
        described = {id(x) for x in arguments if _is_copied_in(x)}
        # Held weakly, to notice when the program has replaced a tensor or a module that the step uses.
        self._guards = [
            (weakref.ref(x), name, value) for x, name, value in run.guards.values() if id(x) not in described
        ]
        self._tensors = [reference for reference, name, _ in self._guards if name == "_array"]

    def hold(self, key: Hashable) -> bool:
        if key != self.key:
            return False
        for reference, name, value in self._guards:
            owner = reference()
            if owner is None:
                continue
            now = getattr(owner, name)
            if now is not value and (isinstance(now, (Tensor, Array)) or isinstance(value, Tensor) or now != value):
                return False
        return True

    def lost_a_tensor(self) -> bool:
        return any(tensor() is None for tensor in self._tensors)


class _History:
    """One thread's runs of one step. The most recently used come last."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self._name = getattr(step, "__name__", type(step).__name__)
        self._rehearsals: list[_Conditions] = []
        self._replays: list[_Replay] = []
        self._misses = 0

    def call(self, leaves: list[Any], structure: trees.Structure) -> Any:
        key = structure, _describe(leaves), modes.current()
        for replay in reversed(self._replays):
            if replay.conditions.hold(key):
                self._replays.remove(replay)
                if not replay.is_current():
                    break
                self._replays.append(replay)
                self._misses = 0
                return replay.run(leaves)

        def run(leaves: list[Any]) -> Any:
            args, kwargs = trees.unflatten(structure, leaves)
            return self._step(*args, **kwargs)

        for rehearsal in self._rehearsals:
            if rehearsal.hold(key):
                self._rehearsals.remove(rehearsal)
                del self._replays[: 1 - _MOST_GRAPHS]
                replay = _Replay(self._name, run, leaves, rehearsal)
                self._replays.append(replay)
                return replay.first_run(leaves)
        return self._rehearse(run, leaves, key)

    def _rehearse(self, run: Callable[[list[Any]], Any], leaves: list[Any], key: Hashable) -> Any:
        """An ordinary run, in which kernels compile, plans are tuned and optimizers make their state."""
        with _recorded() as recorded:
            for leaf in leaves:
                if not isinstance(leaf, Hashable):
                    capturing.refuse(f"an argument of type {type(leaf).__name__}", "pass a tensor on the GPU")
            result = run(leaves)
            recorded.launch_the_rest()
            if recorded.gpu is None:
                return result
            outputs, structure = _outputs(result)
        self._rehearsals = [*self._rehearsals[1 - _MOST_REHEARSALS :], _Conditions(key, recorded, leaves)]
        self._misses += 1
        if self._misses == _PATIENCE:
            warnings.warn(
                f"{self._name} has run {_PATIENCE} times in a row with no replay, because its arguments or the state "
                "that it reads keep changing. Pass what changes as tensors of one shape",
                RuntimeWarning,
                stacklevel=4,
            )
        return trees.unflatten(structure, [x.detach() if isinstance(x, Tensor) else x for x in outputs])


class _Replay:
    """A captured graph, with the host's part in repeating it."""

    def __init__(self, name: str, run: Callable[[list[Any]], Any], leaves: list[Any], rehearsal: _Conditions) -> None:
        from hangsafe._device.cuda.graph import Graph

        self.graph = Graph(rehearsal.gpu.queue().outside, name)
        self._inputs: dict[int, Any] = {}  # by position among the leaves: the arrays that the graph reads instead
        stand_ins: dict[int, Tensor] = {}
        for position, leaf in enumerate(leaves):
            if _is_copied_in(leaf) and id(leaf) not in stand_ins:
                self._inputs[position] = _empty_like(leaf._array)
                stand_ins[id(leaf)] = Tensor(self._inputs[position])

        with _recorded() as recorded:
            try:
                with self.graph.capture(rehearsal.room):
                    outputs, self._structure = _outputs(run([stand_ins.get(id(leaf), leaf) for leaf in leaves]))
                    self._outputs = [x._array if isinstance(x, Tensor) else x for x in outputs]
                    recorded.launch_the_rest()
            except BaseException:
                for owner, attribute, previous in recorded.assigned.values():  # to results that were never computed
                    setattr(owner, attribute, previous)
                raise
        recorded.gpu = rehearsal.gpu
        self.conditions = _Conditions(rehearsal.key, recorded, stand_ins.values())
        self._actions = recorded.actions
        self._assignments = [(owner, key, getattr(owner, key)) for owner, key, _ in recorded.assigned.values()]

    def is_current(self) -> bool:
        return self.graph.is_current() and not self.conditions.lost_a_tensor()

    def first_run(self, leaves: list[Any]) -> Any:
        """Capturing did the host's part, and launched nothing."""
        result = self._launch(leaves)
        if not self.is_current():
            file, line, _ = _native.user_site()
            raise CaptureError(
                f"{self.graph.name}, called at {file}:{line}, replaces a tensor from outside the step with a new one, "
                "which a replay cannot do: update it in place, as in `total += loss` or `average.copy_(...)`"
            )
        return result

    def run(self, leaves: list[Any]) -> Any:
        for action in self._actions:
            action()
        result = self._launch(leaves)
        for owner, name, value in self._assignments:
            setattr(owner, name, value)
        return result

    def _launch(self, leaves: list[Any]) -> Any:
        for position, array in self._inputs.items():
            _copy(leaves[position]._array, array)
        self.graph.replay()
        for position, array in self._inputs.items():
            if self.graph.writes_to(array):
                _copy(array, leaves[position]._array)
        outputs = [Tensor(_copy(x, _empty_like(x))) if isinstance(x, Array) else x for x in self._outputs]
        return trees.unflatten(self._structure, outputs)


@contextlib.contextmanager
def _recorded() -> Iterator[CapturedStep]:
    capturing.thread.step = recorded = CapturedStep(settings.current().fusion)
    try:
        yield recorded
    finally:
        capturing.thread.step = None
        if recorded.deferring is not None:
            recorded.deferring.close()


def _is_copied_in(leaf: object) -> bool:
    """A tensor that needs a gradient is used where it is, so that the gradient reaches it."""
    return isinstance(leaf, Tensor) and not leaf.requires_grad and leaf._array.backend.type == "cuda"


def _describe(leaves: list[Any]) -> Hashable:
    first_seen: dict[int, int] = {}
    described: list[Hashable] = []
    for position, leaf in enumerate(leaves):
        if _is_copied_in(leaf):
            array = leaf._array
            twin = first_seen.setdefault(id(leaf), position)
            described.append((array.backend, array.dtype, array.shape, dense_like(array.shape, array.strides), twin))
        elif isinstance(leaf, Tensor) or not isinstance(leaf, Hashable):
            described.append(_Identity(leaf))
        else:
            described.append((type(leaf), leaf))
    return tuple(described)


class _Identity:
    """Equal only for the very same object, whatever that makes of `==`."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def _outputs(result: object) -> tuple[list[Any], trees.Structure]:
    outputs, structure = trees.flatten(result)
    for output in outputs:
        if isinstance(output, Tensor) and output._array.backend.type != "cuda":
            capturing.refuse("returning a CPU tensor", "return it on the GPU, and move it outside the step")
        if not isinstance(output, (Tensor, int, float, str, type(None))):
            capturing.refuse(
                f"returning a {type(output).__name__}", "return tensors, alone or in tuples, lists or dicts"
            )
    return outputs, structure


def _empty_like(x: Array) -> Array:
    return x.backend.empty(x.shape, x.dtype, dense_like(x.shape, x.strides))


def _copy(source: Array, target: Array) -> Array:
    return target.backend.map("copy", (source,), target.shape, target.dtype, target)
