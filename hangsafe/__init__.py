"""hangsafe: a GPU training runtime that says who is stuck, on what, and which line to read.

Names load on first use, because the watchdog imports this package and must not pay for NumPy. A watched
interpreter imports it as it starts, so it loads nothing of the standard library either. That is also before pytest
could rewrite its asserts, which pytest would warn of without this word: PYTEST_DONT_REWRITE.
"""

# ruff: noqa: F401

from hangsafe._base import moved as _moved

TYPE_CHECKING = False
if TYPE_CHECKING:
    from math import e, inf, nan, pi

    from hangsafe import (
        amp,
        autograd,
        backends,
        cuda,
        data,
        dist,
        engine,
        linalg,
        metrics,
        models,
        nn,
        optim,
        special,
        utils,
    )
    from hangsafe import dist as distributed
    from hangsafe._base.capturing import CaptureError
    from hangsafe._device.backends import device, manual_seed
    from hangsafe._device.draws import Generator
    from hangsafe._device.dtypes import DType as dtype
    from hangsafe._device.dtypes import (
        bfloat16,
        finfo,
        float16,
        float32,
        float64,
        iinfo,
        int8,
        int16,
        int32,
        int64,
        uint8,
    )
    from hangsafe._device.dtypes import bool_ as bool
    from hangsafe._device.dtypes import float16 as half
    from hangsafe._device.dtypes import float32 as float
    from hangsafe._device.dtypes import float64 as double
    from hangsafe._device.dtypes import int16 as short
    from hangsafe._device.dtypes import int32 as int
    from hangsafe._device.dtypes import int64 as long
    from hangsafe._names.hs import *  # noqa: F403
    from hangsafe._progress_bar import progress
    from hangsafe._record.agent import watch
    from hangsafe._record.runtime import expect_wait
    from hangsafe._record.work import work
    from hangsafe._saving import Checkpoints, load, save
    from hangsafe._stand_ins import accelerator, compiler, hub, jit
    from hangsafe._stand_ins import tracing as fx
    from hangsafe._stand_ins.compiler import compile
    from hangsafe._tensor.autocasting import autocast
    from hangsafe._tensor.capture import capture
    from hangsafe._tensor.modes import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
    from hangsafe._tensor.ops.convert import channels_last, contiguous_format, preserve_format
    from hangsafe._tensor.ops.old_spellings import (
        BFloat16Tensor,
        BoolTensor,
        ByteTensor,
        CharTensor,
        DoubleTensor,
        FloatTensor,
        HalfTensor,
        IntTensor,
        LongTensor,
        ShortTensor,
    )
    from hangsafe._tensor.tensor import Size, Tensor
    from hangsafe.amp import GradScaler
    from hangsafe.errors import DeadlockError

_MODULES = (
    "amp",
    "autograd",
    "backends",
    "cuda",
    "data",
    "dist",
    "engine",
    "linalg",
    "metrics",
    "models",
    "nn",
    "optim",
    "special",
    "utils",
)
_NAMES = {
    "_record.agent": "watch",
    "_tensor.autocasting": "autocast",
    "_tensor.modes": "enable_grad inference_mode is_grad_enabled no_grad set_grad_enabled",
    "_device.backends": "device manual_seed",
    "_tensor.capture": "capture",
    "_device.dtypes": "bfloat16 finfo float16 float32 float64 iinfo int8 int16 int32 int64 uint8",
    "errors": "DeadlockError",
    "amp": "GradScaler",
    "_device.draws": "Generator",
    "_stand_ins.compiler": "compile",
    "_tensor.ops.old_spellings": (
        "BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor FloatTensor HalfTensor IntTensor LongTensor "
        "ShortTensor"
    ),
    "_tensor.ops.questions": "_assert",
    "_tensor.ops.convert": "channels_last contiguous_format preserve_format",
    "_progress_bar": "progress",
    "_base.capturing": "CaptureError",
    "_record.work": "work",
    "_record.runtime": "expect_wait",
    "_saving": "Checkpoints load save",
    "_tensor.tensor": "Size Tensor",
}
_OTHER_TYPE_NAMES = {
    "bool": "bool_",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "dtype": "DType",
}
_ABSENT_TYPES = ("complex32", "complex64", "complex128", "uint16", "uint32", "uint64")
_CONSTANTS = ("e", "inf", "nan", "pi")
_HOMES = {name: (module, name) for module, names in _NAMES.items() for name in names.split()}
_HOMES |= {name: ("_device.dtypes", original) for name, original in _OTHER_TYPE_NAMES.items()}


def __dir__() -> list[str]:
    return sorted([*_MODULES, *_CONSTANTS, *_HOMES, *_ops()])


def _imported(module: str) -> object:
    return __import__(module, fromlist=["__name__"])


def _ops() -> dict[str, object]:
    return vars(_imported("hangsafe._tensor.ops.registry"))["PLACES"]["hs"]


if not TYPE_CHECKING:  # so that a type checker still reports unknown names

    def __getattr__(name: str) -> object:
        if name in _MODULES or _moved.new_name(f"hangsafe.{name}"):
            return _imported(f"hangsafe.{name}")
        if name in _CONSTANTS:
            return getattr(_imported("math"), name)
        if name == "__version__":
            return _imported("importlib.metadata").version("hangsafe")
        if name in _HOMES:
            module, original = _HOMES[name]
            value = getattr(_imported(f"hangsafe.{module}"), original)
        elif name in _ABSENT_TYPES:
            value = vars(_imported("hangsafe._base.missing"))["AbsentType"](name)
        else:
            value = _op(name)
        globals()[name] = value
        return value


def _op(name: str) -> object:
    import os

    message = f"module 'hangsafe' has no attribute {name!r}"
    # `from hangsafe import submodule` also asks here first, and must stay cheap.
    path = os.path.join(os.path.dirname(__file__), name)
    if name.startswith("_") or os.path.exists(f"{path}.py") or os.path.isdir(path):
        raise AttributeError(message)
    if name in (ops := _ops()):
        return ops[name]
    from hangsafe._base import missing

    raise missing.error("hangsafe", name, __dir__())
