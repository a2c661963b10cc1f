"""A schedule that goes by a metric."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hangsafe._base import capturing
from hangsafe._base.checks import keywords, option
from hangsafe.optim.lr_scheduler.base import LRScheduler, checked, per_group, rates
from hangsafe.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` when the metric has not improved for more than `patience` steps."""

    @keywords
    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        option("ReduceLROnPlateau", "mode", mode, ("min", "max"))
        option("ReduceLROnPlateau", "threshold_mode", threshold_mode, ("rel", "abs"))
        self.min_lrs = per_group(self, optimizer, "min_lr", min_lr)
        self.optimizer, self.mode, self.factor = optimizer, mode, checked(self, "factor", factor, 0, 1)
        self.patience, self.cooldown = checked(self, "patience", patience), checked(self, "cooldown", cooldown)
        self.threshold, self.threshold_mode, self.eps = threshold, threshold_mode, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = rates(optimizer)

    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        capturing.refuse("ReduceLROnPlateau.step()")
        value = float(metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.num_bad_epochs += 1
        if self._improves(value):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        values = rates(self.optimizer)
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for number, rate in enumerate(values):
                lower = max(rate * self.factor, self.min_lrs[min(number, len(self.min_lrs) - 1)])
                values[number] = lower if rate - lower > self.eps else rate
        self._set(values)

    def _improves(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value < bar if self.mode == "min" else value > bar
