"""Lets a block of code that is run twice get the same random numbers, whatever other threads draw meanwhile."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Draw = TypeVar("_Draw")
_Source = Callable[[Callable[[], Any]], Any]  # gives a draw, given the way to a fresh one


class _Thread(threading.local):
    source: _Source | None = None


_thread = _Thread()


def repeatable(fresh: Callable[_Parameters, _Draw]) -> Callable[_Parameters, _Draw]:
    """For a back end's function that hands out the next draw, as a value from which the numbers follow."""

    @functools.wraps(fresh)
    def draw(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Draw:
        source = _thread.source
        return fresh(*args, **kwargs) if source is None else source(lambda: fresh(*args, **kwargs))

    return draw


@contextlib.contextmanager
def kept_in(draws: list[Any]) -> Iterator[None]:
    """The block takes the draws in the list in turn, and adds those that it needs beyond them."""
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
