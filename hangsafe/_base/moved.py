"""Keeps the names that modules had in earlier releases importable, since pickles and programs hold them."""

from __future__ import annotations

import sys
from _frozen_importlib import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

# Below `hangsafe.`. A package's row covers its modules, unless one has a row of its own.
MOVED = {
    "agent": "_record.agent",
    "diagnosis": "_diagnosis",
    "launchers": "_base.launchers",
    "runtime": "_record.runtime",
    "settings": "_base.settings",
}


def new_name(name: str) -> str | None:
    package, *parts = name.split(".")
    for length in range(len(parts) if package == "hangsafe" else 0, 0, -1):
        if home := MOVED.get(".".join(parts[:length])):
            return ".".join([package, home, *parts[length:]])
    return None


class OldNames:
    """A finder and loader. It comes first in sys.meta_path, or a moved package's modules would be run twice."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, cls) if new_name(name) else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = __import__(new_name(module.__name__) or "", fromlist=["__name__"])


sys.meta_path.insert(0, OldNames)
