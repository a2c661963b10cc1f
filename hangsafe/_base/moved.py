"""Other names under which modules can be imported: those of earlier releases, which pickles hold, and PyTorch's."""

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

_NN_FILES = (
    "activation batchnorm container conv dropout flatten fold instancenorm linear loss module normalization padding "
    "pixelshuffle pooling rnn sparse transformer upsampling utils"
)
# PyTorch's modules that have no namesake here. A row covers only itself.
STAND_INS = {
    "distributed": "dist",
    "backends.cuda": "_stand_ins.backends_cuda",
    "cuda.amp": "_stand_ins.cuda_amp",
    "jit.annotations": "_stand_ins.jit",
    "nn.common_types": "_stand_ins.nn_modules",
    "nn.modules": "_stand_ins.nn_modules",
    **{f"nn.modules.{name}": "_stand_ins.nn_modules" for name in _NN_FILES.split()},
    **{name: f"_stand_ins.{name}" for name in ("accelerator", "compiler", "jit", "serialization")},
    **dict.fromkeys(("fx", "onnx", "overrides"), "_stand_ins.tracing"),
    **dict.fromkeys(("hub", "utils.model_zoo"), "_stand_ins.hub"),
    "_dynamo": "_stand_ins.compiler",
    **dict.fromkeys(("xpu", "backends.mkldnn"), "backends.mps"),
    **dict.fromkeys(("utils.data._utils", "utils.data._utils.collate"), "_stand_ins.collate"),
    "utils._pytree": "_stand_ins.pytree",
}
# A file often imports these for a path that its model never takes. So they import, with all that is below them, and
# whatever is taken from them raises when it is called.
LEFT_OUT = (
    "ao distributions export fft func fx.graph_module multiprocessing nested nn.attention.flex_attention "
    "onnx.symbolic_helper profiler quantization sparse utils.cpp_extension utils.tensorboard"
).split()


def left_out(name: str) -> str | None:
    return next((each for each in LEFT_OUT if f"{name}.".startswith(f"hangsafe.{each}.")), None)


def new_name(name: str) -> str | None:
    package, *parts = name.split(".")
    if package == "hangsafe" and (home := STAND_INS.get(".".join(parts))):
        return f"{package}.{home}"
    for length in range(len(parts) if package == "hangsafe" else 0, 0, -1):
        if home := MOVED.get(".".join(parts[:length])):
            return ".".join([package, home, *parts[length:]])
    return None


class OldNames:
    """A finder and loader. It comes first in sys.meta_path, or a moved package's modules would be run twice."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, cls) if new_name(name) or left_out(name) else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        if part := left_out(module.__name__):
            from hangsafe._base import missing

            vars(module).update(__path__=[], __getattr__=missing.refusing_all(part))
        else:
            sys.modules[module.__name__] = __import__(new_name(module.__name__) or "", fromlist=["__name__"])


sys.meta_path.insert(0, OldNames)
