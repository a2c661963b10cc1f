"""Counts PyTorch's optimizer steps, for the metrics."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from hangsafe import _native

from .torch_ops import keep_from_dynamo

if TYPE_CHECKING:
    from types import ModuleType


def install(optimizer: ModuleType) -> None:
    """For `torch.optim.optimizer`."""
    torch = sys.modules["torch"]

    def count(*_: object) -> None:
        # Inside a compiled step, a native call would break the graph.
        if not torch.compiler.is_compiling():
            _native.count_step()

    optimizer.register_optimizer_step_post_hook(keep_from_dynamo(count))
