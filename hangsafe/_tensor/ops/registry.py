"""Gives an op its public names. Every file in this folder is loaded, so a new op is one function in one file.

    @export                                  # hs.square and Tensor.square
    @export("F")                             # nn.functional only
    @export("hs Tensor", inplace=True)       # Tensor.clamp_ too
    @export(aliases="clip")                  # a second name in each place

`make names` then writes the names where type checkers and the manual find them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar, overload

from hangsafe._base.checks import keywords

_Function = TypeVar("_Function", bound=Callable[..., Any])

IN_PLACE = "in place"  # holds the ops from which methods.py makes a method that overwrites its tensor
PLACES: defaultdict[str, dict[str, Callable[..., Any]]] = defaultdict(dict)


@overload
def export(places: _Function, /) -> _Function: ...
@overload
def export(places: str = ..., /, *, inplace: bool = False, aliases: str = "") -> Callable[[_Function], _Function]: ...
def export(places: Any = "hs Tensor", /, *, inplace: bool = False, aliases: str = "") -> Any:
    """Also does what `keywords` does."""
    if callable(places):
        return export()(places)

    def register(function: _Function) -> _Function:
        checked = keywords(function)
        for name in [function.__name__, *aliases.split()]:
            for place in places.split():
                _add(place, name, checked)
            if inplace:
                _add(IN_PLACE, f"{name}_", checked)
        return checked

    return register


def _add(place: str, name: str, function: Callable[..., Any]) -> None:
    if name in PLACES[place]:
        raise ValueError(f"export: {place}.{name} is already in {PLACES[place][name].__module__}")
    PLACES[place][name] = function
