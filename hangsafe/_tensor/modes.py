"""Each thread's switches: whether ops record gradients, and the type that autocast lowers them to."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar, cast

from hangsafe._device.dtypes import DType

_Function = TypeVar("_Function", bound=Callable[..., Any])
Modes = tuple[bool, DType | None, DType | None]


class _State(threading.local):
    def __init__(self) -> None:
        self.grad = True
        self.cpu: DType | None = None  # autocast's type for each kind of device
        self.cuda: DType | None = None
        self.outer: list[Any] = []  # what the open scopes will restore


state = _State()


def current() -> Modes:
    return state.grad, state.cpu, state.cuda


@contextlib.contextmanager
def applied(modes: Modes) -> Iterator[None]:
    """Runs a block under modes that `current` gave, perhaps on another thread."""
    outer = current()
    state.grad, state.cpu, state.cuda = modes
    try:
        yield
    finally:
        state.grad, state.cpu, state.cuda = outer


def is_grad_enabled() -> bool:
    return state.grad


class Scope:
    """Sets one switch for a `with` block or a decorated function. One object may serve several threads at once."""

    def __init__(self, switch: str, value: object) -> None:
        self._switch = switch
        self._value = value

    def __enter__(self) -> None:
        state.outer.append(getattr(state, self._switch))
        setattr(state, self._switch, self._value)

    def __exit__(self, *error: object) -> None:
        setattr(state, self._switch, state.outer.pop())

    def __call__(self, function: _Function) -> _Function:
        scope = Scope(self._switch, self._value)

        def call(*args: Any, **kwargs: Any) -> Any:
            with scope:
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            # The switch must not stay set while the caller has control.
            generator = function(*args, **kwargs)
            resume, sent = generator.send, None
            while True:
                try:
                    with scope:
                        item = resume(sent)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent = generator.send, (yield item)
                except BaseException as error:
                    resume, sent = generator.throw, error

        return cast(_Function, functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call))


class _GradScope(Scope):
    _enabled: bool

    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        return super().__new__(cls) if function is None else cls()(function)  # `@no_grad` needs no parentheses

    def __init__(self) -> None:
        super().__init__("grad", self._enabled)


class no_grad(_GradScope):
    """Ops on this thread record no history."""

    _enabled = False


class enable_grad(_GradScope):
    """Undoes `no_grad`."""

    _enabled = True


class set_grad_enabled(Scope):
    """Takes effect at once, and is undone at the end if used for a `with` block."""

    def __init__(self, mode: bool) -> None:
        super().__init__("grad", bool(mode))
        self._before = state.grad
        state.grad = bool(mode)

    def __enter__(self) -> None:
        state.grad = self._before
        super().__enter__()

    def __call__(self, function: _Function) -> _Function:
        state.grad = self._before
        return super().__call__(function)


class inference_mode(Scope):
    """`no_grad` under PyTorch's other name. Its results are ordinary tensors."""

    def __new__(cls, mode: Any = True) -> Any:
        return cls()(mode) if callable(mode) else super().__new__(cls)

    def __init__(self, mode: Any = True) -> None:
        super().__init__("grad", not mode)
