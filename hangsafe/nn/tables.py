"""A module's tables: `_parameters`, `_buffers`, `_modules` and those of hooks.

PyTorch keeps members only in such dicts, and model files write to them. Here a member is also an ordinary attribute, so
that reading it costs nothing extra, and a table passes each change on to the attribute and to `hs.capture`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from hangsafe._base import hooks
from hangsafe._base.capturing import CapturedStep, depends_on, thread
from hangsafe._base.hooks import Table

MEMBERS = ("_parameters", "_buffers", "_modules")
HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
ALL = frozenset(MEMBERS + HOOKS)
_SEEN = "_seen_by_capture"  # compares equal for as long as the module's attributes hold the same things


class Made:
    """Makes a module's table when it is first asked for, so that a subclass need not call `__init__`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        return self if module is None else _new_table(module, self._name)


def _new_table(module: Any, name: str) -> Table:
    table = vars(module)[name] = Table(functools.partial(_changed, weakref.ref(module), name))
    return table


def _changed(reference: weakref.ref[Any], name: str, key: Any) -> None:
    if (module := reference()) is None:
        return
    attributes = vars(module)
    table = attributes[name]
    if name in HOOKS:
        note(module, name, tuple(table))
    elif key not in table:
        attributes.pop(key, None)
        note(module, key, None)
    elif attributes.get(key, table) is not table[key]:
        attributes[key] = table[key]
        note(module, key, table[key])


def replace(module: Any, name: str, entries: Mapping[Any, Any]) -> None:
    table = getattr(module, name)
    if entries is not table:
        entries = dict(entries)
        table.clear()
        table.update(entries)


def adopt(module: Any, state: Mapping[str, Any]) -> None:
    """Gives a new module the attributes of another, or of a pickle, in tables of its own."""
    attributes = vars(module)
    attributes.update(state)
    for name in ALL.intersection(state):
        if isinstance(state[name], Table) and state[name].changed is None:  # unpickled, with any handles into it
            state[name].changed = functools.partial(_changed, weakref.ref(module), name)
        else:
            _new_table(module, name).update(state[name])
    if "_non_persistent_buffers_set" in state:
        attributes["_non_persistent_buffers_set"] = set(state["_non_persistent_buffers_set"])


def upgraded(state: dict[str, Any], is_parameter: Any) -> dict[str, Any]:
    """The attributes of a module that version 0.1 pickled, which had other tables."""
    state = dict(state)
    del state["_settings"]
    persistent = state.get("_buffers", {})
    state["_buffers"] = {name: state[name] for name in persistent}
    state["_non_persistent_buffers_set"] = {name for name in persistent if not persistent[name]}
    state["_parameters"] = {name: x for name, x in state.items() if is_parameter(x) and name not in persistent}
    return state


def upgrade_hooks(module: Any) -> None:
    for old, new in (("_pre_hooks", "_forward_pre_hooks"), ("_hooks", "_forward_hooks")):
        for handle in vars(module).pop(old, ()):
            handle.__dict__ = vars(hooks.register(getattr(module, new), handle._hook))


def note(module: Any, name: str, value: object) -> None:
    # What a step sets itself, such as a count of calls, would otherwise have it captured anew for ever.
    if thread.step is None:
        vars(module)[_SEEN] = {**getattr(module, _SEEN), name: value if _is_plain(value) else object()}


def _is_plain(value: object) -> bool:
    """Whether the value never changes and `==` on it is a plain comparison."""
    if isinstance(value, tuple):
        return all(_is_plain(item) for item in value)
    return value is None or isinstance(value, (bool, int, float, str))


def declare(module: Any, step: CapturedStep) -> None:
    """Tells a captured step what it depends on. Submodules count even if they are only indexed, never called."""
    if (id(module), _SEEN) in step.guards:
        return
    depends_on(module, "training", _SEEN)
    for child in module._modules.values():
        if child is not None:
            declare(child, step)
