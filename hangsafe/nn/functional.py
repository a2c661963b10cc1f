"""The layers as functions. Each is defined in `_tensor/ops/`, under `@export("F")`."""

from typing import TYPE_CHECKING

from hangsafe._base import missing
from hangsafe._tensor.ops.registry import PLACES

if TYPE_CHECKING:
    from hangsafe._names.F import *  # noqa: F403
else:
    __all__ = sorted(PLACES["F"])
    globals().update(PLACES["F"])

if not TYPE_CHECKING:  # so that a type checker still reports unknown names
    __getattr__ = missing.getattr_for(__name__)
