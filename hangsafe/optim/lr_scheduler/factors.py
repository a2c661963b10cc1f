"""Schedules that multiply the rate by a function of the step."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from hangsafe._base.checks import keywords, type_name
from hangsafe.optim.lr_scheduler.base import LRScheduler, checked, per_group, rates
from hangsafe.optim.optimizer import Optimizer

Factor = Callable[[int], float]


class _Relative(LRScheduler):
    """Each step changes the rate that it finds, so a rate that was set by hand lasts, and schedules combine."""

    _resumes_with_a_step = False  # given `last_epoch`, PyTorch's takes the step after it at once
    eta_min = 0.0  # the factor applies to what is above it

    def _factor(self, step: int) -> float:
        raise NotImplementedError

    def _rate(self, base: float, step: int) -> float:
        return base if step < 0 else self.eta_min + (base - self.eta_min) * self._factor(step)

    def _get_closed_form_lr(self) -> list[float]:
        return [self._rate(base, self.last_epoch) for base in self.base_lrs]

    def get_lr(self) -> list[float]:
        step = self.last_epoch
        if self._is_initial and step > 0 and not self._resumes_with_a_step:
            return rates(self.optimizer)
        return [self._next(*pair, step) for pair in zip(rates(self.optimizer), self.base_lrs, strict=True)]

    def _next(self, rate: float, base: float, step: int) -> float:
        if math.isclose(rate, self._rate(base, step - 1), rel_tol=1e-14):  # so that rounding does not add up
            return self._rate(base, step)
        before, now = self._factor(step - 1) if step else 1.0, self._factor(step)
        if before == 0:
            return rate + (base - self.eta_min) * now
        return rate if now == before else self.eta_min + (rate - self.eta_min) * now / before

    def _span(self, name: str, total: int, warmup: int) -> int:
        if checked(self, name, total, 1) <= checked(self, "warmup", warmup):
            raise ValueError(f"{type(self).__name__}: got warmup={warmup}, expected fewer steps than {name}={total}")
        return total

    def _share(self, step: int, total: int) -> float:
        return max(step - self._warmup, 0) / (total - self._warmup)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_upgraded(self, state))


def _upgraded(schedule: LRScheduler, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a schedule that version 0.1 pickled had other names."""
    if "_step_count" in state:
        return state
    names = {"_step_size": "step_size", "_gamma": "gamma", "_lowest": "eta_min", "_power": "power"}
    state = {names.get(name, name): value for name, value in state.items()} | {"_step_count": state["last_epoch"] + 1}
    if "_length" in state:
        name = "T_max" if isinstance(schedule, CosineAnnealingLR) else "total_iters"
        state[name] = state.pop("_length") + state["_warmup"]
    if "_milestones" in state:
        state["milestones"] = Counter(state.pop("_milestones"))
    if "_factor" in state:
        state["lr_lambdas"] = [state.pop("_factor")]
    return state


class StepLR(_Relative):
    _resumes_with_a_step = True

    @keywords
    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1, *, warmup: int = 0
    ) -> None:
        self.step_size, self.gamma = checked(self, "step_size", step_size, 1), checked(self, "gamma", gamma)
        super().__init__(optimizer, warmup=warmup, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma ** (step // self.step_size)


class MultiStepLR(_Relative):
    _resumes_with_a_step = True

    @keywords
    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
        *,
        warmup: int = 0,
    ) -> None:
        self.milestones = Counter(checked(self, "milestones", milestone) for milestone in milestones)
        self.gamma = checked(self, "gamma", gamma)
        super().__init__(optimizer, warmup=warmup, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma ** sum(count for milestone, count in self.milestones.items() if step >= milestone)

    def state_dict(self) -> dict[str, Any]:
        # A milestone such as `epochs * 0.5` is a float, which a file cannot have as a key.
        return {**super().state_dict(), "milestones": list(self.milestones.elements())}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        given = {"milestones": Counter(state_dict["milestones"])} if "milestones" in state_dict else {}
        super().load_state_dict({**state_dict, **given})


class ConstantLR(_Relative):
    _resumes_with_a_step = True

    @keywords
    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self.factor, self.total_iters = checked(self, "factor", factor, 0, 1), checked(self, "total_iters", total_iters)
        super().__init__(optimizer, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        return self.factor if step < self.total_iters else 1.0


class LinearLR(_Relative):
    @keywords
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor = checked(self, "start_factor", start_factor, 0, 1)
        self.end_factor = checked(self, "end_factor", end_factor, 0, 1)
        self.total_iters = checked(self, "total_iters", total_iters)
        super().__init__(optimizer, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        share = min(step / self.total_iters, 1) if self.total_iters else 0
        return self.start_factor + (self.end_factor - self.start_factor) * share


class ExponentialLR(_Relative):
    @keywords
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1, *, warmup: int = 0) -> None:
        self.gamma = checked(self, "gamma", gamma)
        super().__init__(optimizer, warmup=warmup, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        return self.gamma**step


class CosineAnnealingLR(_Relative):
    @keywords
    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1, *, warmup: int = 0
    ) -> None:
        self.T_max, self.eta_min = self._span("T_max", T_max, warmup), checked(self, "eta_min", eta_min)
        super().__init__(optimizer, warmup=warmup, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        return (1 + math.cos(math.pi * self._share(step, self.T_max))) / 2


class PolynomialLR(_Relative):
    @keywords
    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1, *, warmup: int = 0
    ) -> None:
        self.total_iters, self.power = self._span("total_iters", total_iters, warmup), checked(self, "power", power)
        super().__init__(optimizer, warmup=warmup, last_epoch=last_epoch)

    def _factor(self, step: int) -> float:
        return (1 - min(self._share(step, self.total_iters), 1.0)) ** self.power


class _ByFunction(LRScheduler):
    _unsaved: ClassVar[tuple[str, ...]] = (*LRScheduler._unsaved, "lr_lambdas")

    @keywords
    def __init__(
        self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1, *, warmup: int = 0
    ) -> None:
        self.lr_lambdas = per_group(self, optimizer, "lr_lambda", lr_lambda)
        for function in self.lr_lambdas:
            if not callable(function):
                raise TypeError(f"{type(self).__name__}: got {type_name(function)}, expected a function of the step")
        super().__init__(optimizer, warmup=warmup, last_epoch=last_epoch)

    def _times(self, values: list[float]) -> list[float]:
        """A group that was added later gets the last function."""
        last = len(self.lr_lambdas) - 1
        return [value * self.lr_lambdas[min(n, last)](self.last_epoch) for n, value in enumerate(values)]

    def state_dict(self) -> dict[str, Any]:
        """With the numbers and strings that a callable object holds."""
        plain = bool | int | float | str
        held = [getattr(function, "__dict__", {}).items() for function in self.lr_lambdas]
        kept = [{name: value for name, value in items if isinstance(value, plain)} or None for items in held]
        return {**super().state_dict(), "lr_lambdas": kept}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for function, held in zip(self.lr_lambdas, state_dict.get("lr_lambdas", ()), strict=False):
            if held:
                vars(function).update(held)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_upgraded(self, state))


class LambdaLR(_ByFunction):
    """The base rate times `lr_lambda(step)`."""

    def get_lr(self) -> list[float]:
        return self._times(self.base_lrs)


class MultiplicativeLR(_ByFunction):
    """The last rate times `lr_lambda(step)`."""

    def get_lr(self) -> list[float]:
        return rates(self.optimizer) if self._is_initial else self._times(rates(self.optimizer))
