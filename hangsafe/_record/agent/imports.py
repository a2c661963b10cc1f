"""Run a hook once a module has been imported, without importing it or replacing its loader."""

from __future__ import annotations

import sys
from _frozen_importlib import ModuleSpec

from hangsafe._base.notices import say_once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import ModuleType

_hooks: dict[str, list[Callable[[ModuleType], object]]] = {}
_finding: set[tuple[int, str]] = set()


def when_imported(name: str, hook: Callable[[ModuleType], object]) -> None:
    """Call `hook(module)` now if the module is loaded, and otherwise as soon as its body has run.

    A hook that raises is reported once, and the import goes on.
    """
    _hooks.setdefault(name, []).append(hook)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    module = sys.modules.get(name)
    if module is None:
        return
    spec = getattr(module, "__spec__", None)
    if getattr(spec, "_initializing", False):
        _announce_end(spec)
    else:
        _run(hook, name, module)


def _run(hook: Callable[[ModuleType], object], name: str, module: ModuleType) -> None:
    try:
        hook(module)
    except Exception as error:
        say_once(f"the agent does not know this version of {name} ({error!r}), so its waits are watched from outside.")


class _AnnouncingSpec(ModuleSpec):
    """importlib clears `_initializing` when the body has run. Listening for that adds no frame to the import."""

    def __setattr__(self, attribute: str, value: object) -> None:
        object.__setattr__(self, attribute, value)
        if attribute != "_initializing" or value:
            return
        object.__setattr__(self, "__class__", ModuleSpec)
        if (module := sys.modules.get(self.name)) is not None:
            for hook in list(_hooks.get(self.name, ())):
                _run(hook, self.name, module)


def _announce_end(spec: object) -> None:
    if type(spec) is ModuleSpec:
        spec.__class__ = _AnnouncingSpec


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _hooks:
            return None
        from _thread import get_ident

        # Another finder may ask all of sys.meta_path in its turn.
        search = (get_ident(), name)
        if search in _finding:
            return None
        _finding.add(search)
        try:
            for finder in list(sys.meta_path):
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                    _announce_end(spec)
                    return spec
            return None
        finally:
            _finding.discard(search)

    @staticmethod
    def invalidate_caches() -> None:
        pass
