"""`allow_tf32` and `deterministic` choose among cuDNN's convolutions. `benchmark` and `enabled` change nothing."""

import sys
import types

from hangsafe import cuda
from hangsafe._device import numerics

allow_tf32: bool = numerics.allow_tf32
deterministic: bool = numerics.deterministic
benchmark = True  # plans are timed unless HANGSAFE_TUNING=0
enabled = True


def is_available() -> bool:
    return cuda.is_available()


class _Settings(types.ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        if name in ("allow_tf32", "deterministic"):
            setattr(numerics, name, bool(value))
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Settings
