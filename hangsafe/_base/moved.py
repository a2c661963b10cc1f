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
    "aliasing": "_tensor.aliasing",
    "array": "_device.array",
    "autocasting": "_tensor.autocasting",
    "autograd.graph": "_tensor.graph",
    "autograd.modes": "_tensor.modes",
    "backends.cpu": "_device.cpu",
    "backends.cuda": "_device.cuda",
    "backends.elementwise": "_device.elementwise",
    "backends.interface": "_device.interface",
    "backends.windows": "_device.windows",
    "capturing": "_tensor.capture",
    "checks": "_base.checks",
    "compute": "_device.compute",
    "diagnosis": "_diagnosis",
    "dtypes": "_device.dtypes",
    "fusion": "_tensor.fusion",
    "launchers": "_base.launchers",
    "layout": "_device.layout",
    "membership": "_base.membership",
    "ops": "_tensor.ops",
    "ops.norm_gradients": "_tensor.norm_gradients",
    "progress_bar": "_progress_bar",
    "recording": "_base.capturing",
    "runtime": "_record.runtime",
    "saving": "_saving",
    "settings": "_base.settings",
    "tensors": "_tensor.tensor",
    "trees": "_base.trees",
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
