"""Schedules whose rate goes up as well as down."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

from hangsafe._base.checks import keywords, option
from hangsafe.optim.lr_scheduler.base import LRScheduler, checked, groups_of, per_group
from hangsafe.optim.optimizer import Optimizer

PerGroup = float | Sequence[float]


def _half_cosine(share: float) -> float:
    """From 0 to 1."""
    return (1 - math.cos(math.pi * share)) / 2


class CosineAnnealingWarmRestarts(LRScheduler):
    """`step` may be given a fractional epoch."""

    @keywords
    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_0, self.T_mult = checked(self, "T_0", T_0, 1), checked(self, "T_mult", T_mult, 1)
        self.eta_min = checked(self, "eta_min", eta_min)
        self.T_i, self.T_cur = T_0, float(last_epoch)  # this cycle's length, and the place in it
        super().__init__(optimizer, last_epoch=last_epoch)

    def _advance(self, epoch: float | None = None) -> None:
        if epoch is None:
            self.T_cur += 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        else:
            self.T_cur, self.T_i = checked(self, "epoch", epoch), self.T_0
            while self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        super()._advance(None if epoch is None else math.floor(epoch))

    def get_lr(self) -> list[float]:
        return [base + (self.eta_min - base) * _half_cosine(self.T_cur / self.T_i) for base in self.base_lrs]


def _check_momentum(owner: object, optimizer: Optimizer) -> None:
    if "momentum" not in optimizer.defaults and "betas" not in optimizer.defaults:
        raise ValueError(
            f"{type(owner).__name__}: {type(optimizer).__name__} has no momentum to cycle: pass cycle_momentum=False"
        )


def _set_momentum(group: dict, value: float) -> None:
    if "betas" in group:
        group["betas"] = (value, *group["betas"][1:])
    else:
        group["momentum"] = value


class OneCycleLR(LRScheduler):
    @keywords
    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        groups = groups_of(self, optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR: expected total_steps, or both epochs and steps_per_epoch")
            total_steps = epochs * steps_per_epoch
        option("OneCycleLR", "anneal_strategy", anneal_strategy, ("cos", "linear"))
        self.total_steps, self.cycle_momentum = checked(self, "total_steps", total_steps, 1), cycle_momentum
        self._anneal_func_type = anneal_strategy
        # Each phase's last step, and the group's keys for the rate and the momentum that it ends at.
        rise = checked(self, "pct_start", pct_start, 0, 1) * total_steps - 1
        back = [(2 * rise, "initial_lr", "max_momentum")] if three_phase else []
        self._phases = [(rise, "max_lr", "base_momentum"), *back, (total_steps - 1, "min_lr", "max_momentum")]
        if cycle_momentum:
            _check_momentum(self, optimizer)
        given = {"max_lr": max_lr, "base_momentum": base_momentum, "max_momentum": max_momentum}
        peaks, lows, highs = (per_group(self, optimizer, name, value) for name, value in given.items())
        for group, peak, low, high in zip(groups if last_epoch == -1 else (), peaks, lows, highs, strict=False):
            group.update(initial_lr=peak / div_factor, max_lr=peak, min_lr=peak / div_factor / final_div_factor)
            if cycle_momentum:
                group.update(max_momentum=high, base_momentum=low)
        super().__init__(optimizer, last_epoch=last_epoch)

    def get_lr(self) -> list[float]:
        step = self.last_epoch
        if step > self.total_steps:
            raise ValueError(f"OneCycleLR: got step {step}, expected at most total_steps={self.total_steps}")
        phases = [(0, "initial_lr", "max_momentum"), *self._phases]
        number = next((n for n in range(1, len(phases)) if step <= phases[n][0]), len(phases) - 1)
        (start, *first), (end, *last) = phases[number - 1 : number + 1]
        share = (step - start) / (end - start) if end != start else 1.0
        share = _half_cosine(share) if self._anneal_func_type == "cos" else share

        def between(group: dict, which: int) -> float:
            return group[first[which]] + (group[last[which]] - group[first[which]]) * share

        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            _set_momentum(group, between(group, 1))
        # A linear one's step past the last goes below zero, and no update follows it.
        return [max(between(group, 0), 0.0) for group in self.optimizer.param_groups]


class CyclicLR(LRScheduler):
    _unsaved: ClassVar[tuple[str, ...]] = (*LRScheduler._unsaved, "_scale_fn_custom")

    @keywords
    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        if scale_fn is None:
            option("CyclicLR", "mode", mode, ("triangular", "triangular2", "exp_range"))
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        option("CyclicLR", "scale_mode", scale_mode, ("cycle", "iterations"))
        self.mode, self.gamma, self._scale_fn_custom, self.scale_mode = mode, gamma, scale_fn, scale_mode
        up = checked(self, "step_size_up", step_size_up, 1)
        self.total_size = up + (up if step_size_down is None else checked(self, "step_size_down", step_size_down))
        self.step_ratio, self.cycle_momentum = up / self.total_size, cycle_momentum
        self.max_lrs = per_group(self, optimizer, "max_lr", max_lr)
        self.base_momentums = per_group(self, optimizer, "base_momentum", base_momentum)
        self.max_momentums = per_group(self, optimizer, "max_momentum", max_momentum)
        if cycle_momentum:
            _check_momentum(self, optimizer)
        self._lows = per_group(self, optimizer, "base_lr", base_lr)
        for group, low in zip(optimizer.param_groups if last_epoch == -1 else (), self._lows, strict=False):
            group["lr"] = low
        super().__init__(optimizer, last_epoch=last_epoch)

    def scale_fn(self, x: float) -> float:
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        return self.gamma**x if self.mode == "exp_range" else 0.5 ** (x - 1) if self.mode == "triangular2" else 1.0

    def get_lr(self) -> list[float]:
        cycle, share = divmod(self.last_epoch / self.total_size, 1)
        height = share / self.step_ratio if share <= self.step_ratio else (1 - share) / (1 - self.step_ratio)
        height *= self.scale_fn(int(cycle) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        groups = self.optimizer.param_groups if self.cycle_momentum else ()
        for group, low, high in zip(groups, self.base_momentums, self.max_momentums, strict=False):
            _set_momentum(group, high - (high - low) * height)
        return [low + (high - low) * height for low, high in zip(self._lows, self.max_lrs, strict=True)]
