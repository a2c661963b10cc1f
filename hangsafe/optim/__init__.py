"""Optimizers, with PyTorch's names, defaults and state dicts."""

from hangsafe.optim import lr_scheduler
from hangsafe.optim.optimizer import Optimizer
from hangsafe.optim.rules import SGD, Adam, AdamW

__all__ = ["Optimizer", "SGD", "Adam", "AdamW", "lr_scheduler"]
