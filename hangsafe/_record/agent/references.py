"""Which objects some running code can get at, and what it calls them. Nothing here runs the program's own code."""

from __future__ import annotations

import gc
import sys
from _thread import get_ident
from _weakref import ref

from hangsafe._native import agent as native
from hangsafe._record.agent.wrapping import is_standard, is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from types import CodeType, FrameType
    from typing import Any

_MOST_OBJECTS = 1500
_MOST_STEPS = 7
_LONGEST_CONTAINER = 256
_CONTAINERS = (list, tuple, dict, set, frozenset)
# Each of these leads to what some other thread or task is using.
_HUBS = {"Task", "_UnixSelectorEventLoop"}
_AWAITABLE_MODULES = ("thread", "queue", "asyncio", "concurrent", "multiprocess")
_Function = type(is_users)
_Module = type(sys)
_Code = type(is_users.__code__)


class Reach:
    """The ids of some locks, events, queues and the like, each only while it lives: a new one may get its id."""

    def __init__(self) -> None:
        self.objects: dict[int, Callable[[], object]] = {}

    def __contains__(self, key: int) -> bool:
        return key in self.objects and self.objects[key]() is not None


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    """From `frame` outwards. In a forked child, what called multiprocessing's bootstrap is the parent's."""
    while frame is not None:
        yield frame
        if frame.f_code.co_name == "_bootstrap" and is_standard(frame.f_code):
            return
        frame = frame.f_back


def other_threads_frames() -> dict[int, FrameType]:
    """By ident. With this thread's own, they would form a cycle that keeps every thread's variables alive."""
    frames = native.current_frames()
    frames.pop(get_ident(), None)
    return frames


def within_reach(frames: Iterable[FrameType]) -> Reach:
    """What these frames' variables lead to, and the globals named by their code or by code that it names."""
    names: set[str] = set()
    found: list[object] = []
    for frame in frames:
        found += native.variables_of(frame).values()
        found += _named_globals(frame.f_code, frame.f_globals, names)
    reach, seen, is_awaitable = Reach(), set[int](), dict[int, bool]()
    for _ in range(_MOST_STEPS):
        level, found = found, []
        for each in level:
            if gc.is_tracked(each) and id(each) not in seen:
                seen.add(id(each))
                if (kind := id(type(each))) not in is_awaitable:
                    is_awaitable[kind] = _is_awaitable(type(each))
                if is_awaitable[kind]:
                    reach.objects[id(each)] = ref(each)
                found += _neighbours(each, names)
                if len(seen) >= _MOST_OBJECTS:
                    return reach
    return reach


def _is_awaitable(kind: type) -> bool:
    """A weak reference to anything else could show: PyTorch refuses to swap a tensor that has one."""
    bases, offset = (type.__dict__[name].__get__(kind) for name in ("__mro__", "__weakrefoffset__"))
    names = (type.__repr__(base).removeprefix("<class '").lstrip("_") for base in bases)
    return bool(offset) and any(name.startswith(_AWAITABLE_MODULES) for name in names)


def _named_globals(code: CodeType, namespace: dict[str, object], names: set[str]) -> list[object]:
    if is_standard(code):
        return []
    own = [*code.co_names, *(name for inner in code.co_consts if type(inner) is _Code for name in inner.co_names)]
    names.update(own)
    return [dict.get(namespace, name) for name in own]


def _neighbours(each: Any, names: set[str]) -> list[object]:
    kind = type(each)
    if kind is _Function:
        held = [*(each.__closure__ or ()), each.__defaults__]
        return held + _named_globals(each.__code__, each.__globals__, names) if is_users(each.__code__) else held
    if issubclass(kind, (_Module, type)):
        owner: Any = type if issubclass(kind, type) else _Module
        attributes = owner.__dict__["__dict__"].__get__(each)
        return [attributes[name] for name in names.intersection(attributes)]
    if kind.__name__ in _HUBS:
        return []
    if kind in _CONTAINERS and len(each) > _LONGEST_CONTAINER:
        return []
    return gc.get_referents(each)[:_LONGEST_CONTAINER]


def name_of(thing: object, frame: FrameType | None) -> str:
    """What the nearest code outside the standard library calls it, or else the standard library or the script."""
    frames = sorted(list(stack_of(frame))[:12], key=lambda each: is_standard(each.f_code))
    for each in frames:
        mentioned = each.f_code.co_names
        variables = native.variables_of(each)
        variables.update({name: each.f_globals[name] for name in mentioned if name in each.f_globals})
        for name, value in variables.items():
            if value is thing and name != "self":
                return name
        for name, value in variables.items():
            if step := _step_to(thing, value, mentioned):
                return f"{type(value).__name__ if name == 'self' else name}{step}"
    # An exit handler or a thread's target may be the object's own method, with no frame that names it.
    script = sys.modules.get("__main__")
    named = list(vars(script).items()) if type(script) is _Module else []
    return next((name for name, value in named if value is thing and type(name) is str), "")


def _step_to(thing: object, owner: Any, mentioned: tuple[str, ...]) -> str:
    if type(owner) in (list, tuple, dict):
        if len(owner) > _LONGEST_CONTAINER:
            return ""
        items = list(owner.items()) if type(owner) is dict else enumerate(owner)
        return next((f"[{key!r}]" for key, item in items if item is thing and type(key) in (int, str)), "")
    return next((f".{name}" for name in mentioned if native.plain_attribute(owner, name) is thing), "")
