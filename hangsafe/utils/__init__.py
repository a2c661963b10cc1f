"""Helpers around a model, under PyTorch's names."""

from hangsafe.utils import checkpoint, hooks

__all__ = ["checkpoint", "hooks"]
