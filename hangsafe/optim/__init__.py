"""Optimizers, with PyTorch's names, defaults and state dicts."""

from typing import TYPE_CHECKING

from hangsafe._base import missing
from hangsafe.optim import lr_scheduler
from hangsafe.optim.adaptive import Adadelta, Adagrad, RMSprop
from hangsafe.optim.optimizer import Optimizer
from hangsafe.optim.rules import SGD, Adam, AdamW

__all__ = ["Optimizer", "SGD", "Adam", "AdamW", "RMSprop", "Adadelta", "Adagrad", "lr_scheduler"]

if not TYPE_CHECKING:  # so that a type checker still reports unknown names
    __getattr__ = missing.getattr_for(__name__)
