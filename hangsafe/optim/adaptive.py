"""RMSprop, Adadelta and Adagrad. PyTorch's `foreach`, `fused` and `capturable` are accepted and have no effect."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from hangsafe._base.checks import keywords
from hangsafe._tensor.tensor import Tensor
from hangsafe.optim.fused import FusedOptimizer
from hangsafe.optim.group import FLAG, SIZE, Check
from hangsafe.optim.optimizer import Params
from hangsafe.optim.rules import COMMON, descent


class _Adaptive(FusedOptimizer):
    def _row(self, group: Mapping[str, Any]) -> Sequence[float]:
        return [group[key] for key in self._checks]


class RMSprop(_Adaptive):
    _state_names = ("square_avg",)
    _optional_state = ("momentum_buffer", "grad_avg")
    _checks: ClassVar[Mapping[str, Check]] = {**COMMON, "alpha": SIZE, "eps": SIZE, "momentum": SIZE, "centered": FLAG}

    @keywords
    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        values = lr, weight_decay, maximize, alpha, eps, momentum, centered
        super().__init__(params, dict(zip(self._checks, values, strict=True)))

    def _names_in_use(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return self._state_names + ("momentum_buffer",) * bool(group["momentum"]) + ("grad_avg",) * group["centered"]

    def _formula(self, p: Tensor, g: Tensor, step: Tensor, row: Sequence[Tensor], state: dict[str, Tensor]) -> Tensor:
        lr, decay, maximize, alpha, eps, momentum, *_ = row
        g = descent(p, g, decay, maximize)
        spread = state["square_avg"] = state["square_avg"] * alpha + g * g * (1 - alpha)
        if "grad_avg" in state:
            mean = state["grad_avg"] = state["grad_avg"] * alpha + g * (1 - alpha)
            spread = spread - mean * mean
        change = g / (spread.sqrt() + eps)
        if "momentum_buffer" in state:
            change = state["momentum_buffer"] = state["momentum_buffer"] * momentum + change
        return p - change * lr


class Adadelta(_Adaptive):
    _state_names = ("square_avg", "acc_delta")
    _checks: ClassVar[Mapping[str, Check]] = {**COMMON, "rho": SIZE, "eps": SIZE}

    @keywords
    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, dict(zip(self._checks, (lr, weight_decay, maximize, rho, eps), strict=True)))

    def _formula(self, p: Tensor, g: Tensor, step: Tensor, row: Sequence[Tensor], state: dict[str, Tensor]) -> Tensor:
        lr, decay, maximize, rho, eps, *_ = row
        g = descent(p, g, decay, maximize)
        square = state["square_avg"] = state["square_avg"] * rho + g * g * (1 - rho)
        change = (state["acc_delta"] + eps).sqrt() / (square + eps).sqrt() * g
        state["acc_delta"] = state["acc_delta"] * rho + change * change * (1 - rho)
        return p - change * lr


class Adagrad(_Adaptive):
    _state_names = ("sum",)
    _checks: ClassVar[Mapping[str, Check]] = {
        **COMMON,
        "lr_decay": SIZE,
        "eps": SIZE,
        "initial_accumulator_value": SIZE,
    }

    @keywords
    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        fused: bool | None = None,
    ) -> None:
        values = lr, weight_decay, maximize, lr_decay, eps, initial_accumulator_value
        super().__init__(params, dict(zip(self._checks, values, strict=True)))

    def _formula(self, p: Tensor, g: Tensor, step: Tensor, row: Sequence[Tensor], state: dict[str, Tensor]) -> Tensor:
        lr, decay, maximize, lr_decay, eps, initial, *_ = row
        g = descent(p, g, decay, maximize)
        total = state["sum"] = initial.where(step == 1, state["sum"]) + g * g
        return p - g / (total.sqrt() + eps) * (lr / (1 + (step - 1) * lr_decay))
