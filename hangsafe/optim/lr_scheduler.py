"""Learning-rate schedules, with PyTorch's names. Each is a formula of the number of steps, so it resumes exactly."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from hangsafe._base import capturing
from hangsafe._base.checks import keywords, type_name
from hangsafe.optim.optimizer import Optimizer

__all__ = ["LRScheduler", "StepLR", "MultiStepLR", "CosineAnnealingLR", "PolynomialLR", "LambdaLR"]


class LRScheduler:
    """The base class. The first `warmup` steps rise in a line to the optimizer's rate, and count towards the total."""

    def __init_subclass__(cls) -> None:
        if "get_lr" in vars(cls):  # PyTorch's way to a schedule of one's own, which nothing here would call
            raise TypeError(f"{cls.__name__}: get_lr is not supported: give the factor for each step to LambdaLR")

    def __init__(self, optimizer: Optimizer, warmup: int = 0) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: got {type_name(optimizer)}, expected a hangsafe optimizer")
        self.optimizer = optimizer
        self._warmup = self._checked("warmup", warmup, 0)
        self.last_epoch = 0  # the number of steps so far, under PyTorch's name for it
        self.base_lrs: list[float] = []
        self._apply()

    def step(self) -> None:
        """Call it after `optimizer.step()`, inside a captured step or outside."""
        capturing.repeat(self._advance)

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the count and the base rates, from here or from PyTorch. The schedule's shape stays as it was made."""
        capturing.refuse("load_state_dict()")
        groups = len(self.optimizer.param_groups)
        if "last_epoch" not in state_dict or len(state_dict.get("base_lrs", ())) != groups:
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: got {dict(state_dict)}, "
                f"expected 'last_epoch', and 'base_lrs' for {groups} groups"
            )
        steps = self._checked("last_epoch", state_dict["last_epoch"], 0)
        self.base_lrs = [self._checked("base_lrs", rate, 0) for rate in state_dict["base_lrs"]]
        self.last_epoch = steps
        self._apply()

    def _rate(self, base: float, step: int) -> float:
        raise NotImplementedError

    def _advance(self) -> None:
        self.last_epoch += 1
        self._apply()

    def _apply(self) -> None:
        groups = self.optimizer.param_groups
        self.base_lrs += [group.setdefault("initial_lr", group["lr"]) for group in groups[len(self.base_lrs) :]]
        rise = min((self.last_epoch + 1) / self._warmup, 1.0) if self._warmup else 1.0
        for group, base in zip(groups, self.base_lrs, strict=True):
            group["lr"] = rise * self._rate(base, self.last_epoch)

    def _checked(self, name: str, value: Any, least: int) -> Any:
        if not isinstance(value, Real) or not least <= float(value) < math.inf:
            raise ValueError(f"{type(self).__name__}: got {name}={value!r}, expected a number that is {least} or more")
        return value

    def _span(self, name: str, total: int, warmup: int) -> int:
        if self._checked(name, total, 1) <= self._checked("warmup", warmup, 0):
            raise ValueError(f"{type(self).__name__}: got warmup={warmup}, expected fewer steps than {name}={total}")
        return total - warmup


class StepLR(LRScheduler):
    @keywords
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, *, warmup: int = 0) -> None:
        self._step_size, self._gamma = self._checked("step_size", step_size, 1), self._checked("gamma", gamma, 0)
        super().__init__(optimizer, warmup)

    def _rate(self, base: float, step: int) -> float:
        return base * self._gamma ** (step // self._step_size)


class MultiStepLR(LRScheduler):
    @keywords
    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, *, warmup: int = 0) -> None:
        self._milestones = [self._checked("milestones", milestone, 0) for milestone in milestones]
        self._gamma = self._checked("gamma", gamma, 0)
        super().__init__(optimizer, warmup)

    def _rate(self, base: float, step: int) -> float:
        return base * self._gamma ** sum(step >= milestone for milestone in self._milestones)


class CosineAnnealingLR(LRScheduler):
    @keywords
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, *, warmup: int = 0) -> None:
        self._length, self._lowest = self._span("T_max", T_max, warmup), self._checked("eta_min", eta_min, 0)
        super().__init__(optimizer, warmup)

    def _rate(self, base: float, step: int) -> float:
        share = max(step - self._warmup, 0) / self._length
        return self._lowest + (base - self._lowest) * (1 + math.cos(math.pi * share)) / 2


class PolynomialLR(LRScheduler):
    @keywords
    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, *, warmup: int = 0) -> None:
        self._length, self._power = self._span("total_iters", total_iters, warmup), self._checked("power", power, 0)
        super().__init__(optimizer, warmup)

    def _rate(self, base: float, step: int) -> float:
        share = min(max(step - self._warmup, 0) / self._length, 1.0)
        return base * (1 - share) ** self._power


class LambdaLR(LRScheduler):
    """The base rate times `lr_lambda(step)`."""

    @keywords
    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float], *, warmup: int = 0) -> None:
        if not callable(lr_lambda):
            raise TypeError(f"LambdaLR: got {type_name(lr_lambda)}, expected one function of the step")
        self._factor = lr_lambda
        super().__init__(optimizer, warmup)

    def _rate(self, base: float, step: int) -> float:
        return base * self._factor(step)
