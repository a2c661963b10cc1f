"""Where a thread's random numbers come from, if not from its device's generator.

A draw is a seed and a number, from which all the values of one op follow.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import hangsafe as hs
from hangsafe._base import capturing
from hangsafe._device import backends

_DEFAULT_SEED = 67280421310721  # as in PyTorch, a new generator is not random
_Parameters = ParamSpec("_Parameters")
_Draw = TypeVar("_Draw")
_Source = Callable[[Callable[[], Any]], Any]  # gives a draw, given the way to a fresh one


class _Thread(threading.local):
    source: _Source | None = None
    generator: Generator | None = None


_thread = _Thread()


class Generator:
    """Random numbers apart from the global ones, for `generator=`. One serves any device."""

    def __init__(self, device: Any = "cpu") -> None:
        self.device = backends.device(device)
        self.manual_seed(_DEFAULT_SEED)

    def manual_seed(self, seed: int) -> Generator:
        self._seed, self._draws = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(int.from_bytes(os.urandom(8), "little")).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> Any:
        return hs.tensor([(self._seed + 2**63) % 2**64 - 2**63, self._draws])

    def set_state(self, new_state: Any) -> Generator:
        seed, draws = new_state.tolist()
        self.manual_seed(seed)._draws = draws
        return self

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        capturing.refuse("an op with generator=", "leave it out, or draw outside the step")
        outer, _thread.generator = _thread.generator, self
        try:
            yield
        finally:
            _thread.generator = outer


def from_generator() -> tuple[int, int] | None:
    """The next draw of the generator that the running op was given, if any."""
    if (generator := _thread.generator) is None:
        return None
    generator._draws += 1
    return generator._seed, generator._draws - 1


def repeatable(fresh: Callable[_Parameters, _Draw]) -> Callable[_Parameters, _Draw]:
    """For a back end's function that hands out the next draw, as a value from which the numbers follow."""

    @functools.wraps(fresh)
    def draw(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Draw:
        source = _thread.source
        return fresh(*args, **kwargs) if source is None else source(lambda: fresh(*args, **kwargs))

    return draw


@contextlib.contextmanager
def kept_in(draws: list[Any]) -> Iterator[None]:
    """The block takes the list's draws in turn and adds any more that it needs, so a second run repeats the first."""
    outer, earlier = _thread.source, iter(list(draws))

    def source(fresh: Callable[[], Any]) -> Any:
        draw = next(earlier, None)
        if draw is None:
            draws.append(draw := fresh() if outer is None else outer(fresh))
        return draw

    _thread.source = source
    try:
        yield
    finally:
        _thread.source = outer
