"""Schedules made of others."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from hangsafe._base.checks import keywords
from hangsafe.optim.lr_scheduler.base import LRScheduler, rates
from hangsafe.optim.lr_scheduler.plateau import ReduceLROnPlateau
from hangsafe.optim.optimizer import Optimizer


class _Combined(LRScheduler):
    _unsaved: ClassVar[tuple[str, ...]] = (*LRScheduler._unsaved, "_schedulers")

    def _take(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        name = type(self).__name__
        if not schedulers or any(isinstance(each, ReduceLROnPlateau) for each in schedulers):
            raise ValueError(f"{name}: expected one schedule or more, and no ReduceLROnPlateau, which needs a metric")
        self.optimizer, self._schedulers = optimizer or schedulers[0].optimizer, list(schedulers)
        if any(each.optimizer is not self.optimizer for each in schedulers):
            raise ValueError(f"{name}: got schedules of different optimizers, expected all of one")

    def _members(self) -> list[LRScheduler]:
        return [x for each in self._schedulers for x in (each._members() if isinstance(each, _Combined) else [each])]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [each.state_dict() for each in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        states = state_dict.get("_schedulers", ())
        if len(states) != len(self._schedulers):
            raise ValueError(f"load_state_dict: got {len(states)} schedules, expected {len(self._schedulers)}")
        found = rates(self.optimizer)
        for each, state in zip(self._schedulers, states, strict=True):
            each.load_state_dict(state)
        for group, rate in zip(self.optimizer.param_groups, found, strict=True):
            group["lr"] = rate
        super().load_state_dict({"last_epoch": 0, **state_dict})


class SequentialLR(_Combined):
    """One schedule until the first milestone, the next until the second, and so on."""

    @keywords
    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        self._take(optimizer, schedulers)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"SequentialLR: got {len(milestones)} milestones, expected {len(schedulers) - 1}")
        self._milestones, self.last_epoch = list(milestones), last_epoch + 1
        # Each took its first step as it was made, and only the first's is to count.
        self._set([group["initial_lr"] for group in optimizer.param_groups])
        for each in self._members():
            each.last_epoch -= 1
        schedulers[bisect.bisect_right(self._milestones, 0)]._initial_step()
        self._last_lr = rates(optimizer)

    def _advance(self, epoch: Any = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        number = bisect.bisect_right(self._milestones, self.last_epoch)
        start = self._milestones[number - 1] if number else 0
        if epoch is not None or (number and start == self.last_epoch):
            self._schedulers[number]._advance(self.last_epoch - start)
        else:
            self._schedulers[number].step()
        self._last_lr = rates(self.optimizer)


class ChainedScheduler(_Combined):
    """Steps all of its schedules each time."""

    @keywords
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._take(optimizer, schedulers)
        self._last_lr = rates(self.optimizer)

    def _advance(self, epoch: Any = None) -> None:
        for each in self._schedulers:
            each.step() if epoch is None else each.step(epoch)
        self._last_lr = rates(self.optimizer)
