"""Helpers around a model, under PyTorch's names."""

from typing import TYPE_CHECKING

from hangsafe._base import missing
from hangsafe.utils import checkpoint, data, hooks

__all__ = ["checkpoint", "data", "hooks"]

if not TYPE_CHECKING:  # so that a type checker still reports unknown names
    __getattr__ = missing.getattr_for(__name__)
