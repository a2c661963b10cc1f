"""Reverse-mode differentiation."""

from hangsafe._tensor.modes import enable_grad, no_grad, set_grad_enabled
from hangsafe.autograd.function import Function

__all__ = ["Function", "enable_grad", "no_grad", "set_grad_enabled"]
