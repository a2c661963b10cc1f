"""What all schedules share: stepping, warm-up and state."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, ClassVar, TypeVar, cast

from hangsafe._base import capturing
from hangsafe._base.checks import type_name
from hangsafe.optim.optimizer import Optimizer

_Function = TypeVar("_Function", bound=Callable[..., Any])


def checked(owner: object, name: str, value: Any, least: float = 0, most: float = math.inf) -> Any:
    if not isinstance(value, Real) or not least <= float(value) <= most or value == math.inf:
        expected = f"that is {least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{type(owner).__name__}: got {name}={value!r}, expected a number {expected}")
    return value


def groups_of(owner: object, optimizer: Optimizer) -> list[dict[str, Any]]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{type(owner).__name__}: got {type_name(optimizer)}, expected a hangsafe optimizer")
    return optimizer.param_groups


def per_group(owner: object, optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    count = len(groups_of(owner, optimizer))
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{type(owner).__name__}: got {len(value)} values of {name}, expected one or {count}")
    return list(value)


def rates(optimizer: Optimizer) -> list[float]:
    return [group["lr"] for group in optimizer.param_groups]


def _in_pytorchs_order(init: _Function) -> _Function:
    """Subclasses that were written for PyTorch pass `last_epoch` second."""

    @functools.wraps(init)
    def reordered(self: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        init(self, optimizer, *args[2:], **dict(zip(["last_epoch", "verbose"], args, strict=False)), **kwargs)

    return cast(_Function, reordered)


class LRScheduler:
    """The base class. A subclass defines `get_lr`, as in PyTorch.

    The first `warmup` steps rise in a line to the optimizer's rate, and count towards the total.
    """

    _unsaved: ClassVar[tuple[str, ...]] = ("optimizer", "_is_initial")
    _is_initial = False
    _get_lr_called_within_step = True  # subclasses that were written for PyTorch look at it
    _warmup = 0

    @_in_pytorchs_order
    def __init__(self, optimizer: Optimizer, warmup: int = 0, *, last_epoch: int = -1, verbose: Any = False) -> None:
        for group in groups_of(self, optimizer):
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(
                    f"{type(self).__name__}: got last_epoch={last_epoch}, but the optimizer has no 'initial_lr': "
                    "load its state first"
                )
        self.optimizer = optimizer
        self._warmup = checked(self, "warmup", warmup)
        self.last_epoch = last_epoch  # the number of steps so far, under PyTorch's name for it
        self.base_lrs: list[float] = []
        self._take_new_groups()
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def get_lr(self) -> list[float]:
        """The rates for the step `last_epoch`. The optimizer still has those of the step before."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr()")

    def step(self, epoch: Any = None) -> None:
        """Call it after `optimizer.step()`, inside a captured step or outside."""
        capturing.repeat(lambda: self._advance(epoch))

    def _advance(self, epoch: Any = None) -> None:
        self._step_count += 1
        self._take_new_groups()
        if 0 <= self.last_epoch < self._warmup - 1:  # `get_lr` knows nothing of the warm-up
            self._set([rate / self._rise() for rate in rates(self.optimizer)])
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        values = self.get_lr() if epoch is None else self._get_closed_form_lr()
        self._set([self._rise() * rate for rate in values])

    def _get_closed_form_lr(self) -> list[float]:
        """The rates from `last_epoch` alone."""
        return self.get_lr()

    def _rise(self) -> float:
        return min((self.last_epoch + 1) / self._warmup, 1.0) if self._warmup else 1.0

    def _set(self, values: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, values, strict=True):
            group["lr"] = rate
        self._last_lr = values

    def _take_new_groups(self) -> None:
        groups = self.optimizer.param_groups[len(self.base_lrs) :]
        self.base_lrs += [group.setdefault("initial_lr", group["lr"]) for group in groups]

    def get_last_lr(self) -> list[float]:
        return list(getattr(self, "_last_lr", None) or rates(self.optimizer))

    def state_dict(self) -> dict[str, Any]:
        return {name: copy.copy(value) for name, value in vars(self).items() if name not in self._unsaved}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """From here or from PyTorch. It sets the rates too, unless something else has set them since this schedule."""
        capturing.refuse("load_state_dict()")
        groups = len(self.optimizer.param_groups)
        if "last_epoch" not in state_dict or len(state_dict.get("base_lrs", [0] * groups)) != groups:
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: got {dict(state_dict)}, "
                f"expected 'last_epoch', and 'base_lrs' for {groups} groups"
            )
        checked(self, "last_epoch", state_dict["last_epoch"], -1)
        for rate in state_dict.get("base_lrs", ()):
            checked(self, "base_lrs", rate)
        is_ours = rates(self.optimizer) == getattr(self, "_last_lr", None)
        vars(self).update({name: copy.copy(value) for name, value in state_dict.items() if name not in self._unsaved})
        if state_dict.keys() == {"last_epoch", "base_lrs"}:  # version 0.1 took the rates from these alone
            self._set([self._rise() * rate for rate in self._get_closed_form_lr()])
        elif is_ours:
            self._set(self._last_lr)
