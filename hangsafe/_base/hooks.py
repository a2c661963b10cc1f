"""Registering a function that a module, a tensor or an optimizer calls."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

Hook = Callable[..., Any]
_numbers = itertools.count()


class RemovableHandle:
    """One hook's place in its owner's table."""

    def __init__(self, table: OrderedDict[int, Any]) -> None:
        self._table = table
        self.id = next(number for number in _numbers if number not in table)  # a pickle brings numbers of its own

    def remove(self) -> None:
        self._table.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register(table: OrderedDict[int, Any], hook: Hook, prepend: bool = False) -> RemovableHandle:
    if not callable(hook):
        raise TypeError(f"got {type(hook).__name__} as a hook, expected a function")
    handle = RemovableHandle(table)
    table[handle.id] = hook
    table.move_to_end(handle.id, last=not prepend)
    return handle


class Table(OrderedDict[Any, Any]):
    """A dict that calls `changed(key)` after each change. A copy of it calls nothing."""

    def __init__(self, changed: Callable[[Any], None] | None = None) -> None:
        self.changed = changed

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        if self.changed is not None:
            self.changed(key)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(key)
        if self.changed is not None:
            self.changed(key)

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self and default:
            return default[0]
        value = self[key]
        del self[key]
        return value

    def popitem(self, last: bool = True) -> tuple[Any, Any]:
        key = next(reversed(self) if last else iter(self), None)
        return key, self.pop(key)

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def copy(self) -> Any:
        return OrderedDict(self)

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __copy__(self) -> Any:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (), None, None, iter(self.items())
