"""Reverse-mode differentiation."""

import hangsafe.ops  # noqa: F401  (Tensor, the graph and the ops need each other, and load in that order)
from hangsafe.autograd.function import Function
from hangsafe.autograd.modes import enable_grad, no_grad, set_grad_enabled

__all__ = ["Function", "enable_grad", "no_grad", "set_grad_enabled"]
