"""SGD, Adam and AdamW.

PyTorch's `foreach`, `fused` and `capturable` are accepted and have no effect: every step here is fused and capturable.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from hangsafe._base.checks import keywords
from hangsafe._tensor.tensor import Tensor
from hangsafe.optim.fused import FusedOptimizer
from hangsafe.optim.group import BETAS, FLAG, SIZE, Check
from hangsafe.optim.optimizer import Params

COMMON = {"lr": SIZE, "weight_decay": SIZE, "maximize": FLAG}


def descent(p: Tensor, g: Tensor, weight_decay: Tensor, maximize: Tensor) -> Tensor:
    return g * (1 - 2 * maximize) + p * weight_decay


class SGD(FusedOptimizer):
    """Stochastic gradient descent, with momentum if asked for."""

    _rule = "sgd"
    _state_names = ("momentum_buffer",)
    _checks: ClassVar[Mapping[str, Check]] = {**COMMON, "momentum": SIZE, "dampening": SIZE, "nesterov": FLAG}

    @keywords
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _check_group(self, group: Mapping[str, Any]) -> None:
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError(
                f"SGD: got momentum={group['momentum']} and dampening={group['dampening']}, "
                "but nesterov needs some momentum and no dampening"
            )

    def _row(self, group: Mapping[str, Any]) -> Sequence[float]:
        return [group[key] for key in ("lr", "weight_decay", "maximize", "momentum", "dampening", "nesterov")]

    def _names_in_use(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return self._state_names if group["momentum"] else ()

    def _read_state(self, parameter: Tensor, values: Mapping[str, Any]) -> dict[str, Any]:
        # PyTorch keeps no count for SGD. All that matters of it is whether the momentum has been started.
        if values.get("momentum_buffer") is not None:
            values = {"step": 1, **values}
        return super()._read_state(parameter, values)


class Adam(FusedOptimizer):
    """Adam. Its weight decay is added to the gradient, unless it is decoupled."""

    _rule = "adam"
    _state_names = ("exp_avg", "exp_avg_sq")
    _optional_state = ("max_exp_avg_sq",)
    _checks: ClassVar[Mapping[str, Check]] = {
        **COMMON,
        "betas": BETAS,
        "eps": SIZE,
        "amsgrad": FLAG,
        "decoupled_weight_decay": FLAG,
    }

    @keywords
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _row(self, group: Mapping[str, Any]) -> Sequence[float]:
        common = group["lr"], group["weight_decay"], group["maximize"]
        return (*common, *group["betas"], group["eps"], group["decoupled_weight_decay"])

    def _names_in_use(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return self._state_names + self._optional_state if group["amsgrad"] else self._state_names

    def _has_kernel(self, group: Mapping[str, Any]) -> bool:
        return not group["amsgrad"]

    def _formula(self, p: Tensor, g: Tensor, step: Tensor, row: Sequence[Tensor], state: dict[str, Tensor]) -> Tensor:
        lr, decay, maximize, beta1, beta2, eps, decoupled, *_ = row
        g = descent(p, g, decay * (1 - decoupled), maximize)
        mean = state["exp_avg"] = state["exp_avg"] * beta1 + g * (1 - beta1)
        square = state["exp_avg_sq"] = state["exp_avg_sq"] * beta2 + g * g * (1 - beta2)
        most = state["max_exp_avg_sq"] = state["max_exp_avg_sq"].maximum(square)
        change = mean / ((most / (1 - beta2**step)).sqrt() + eps) * (lr / (1 - beta1**step))
        return p * (1 - lr * decay * decoupled) - change


class AdamW(Adam):
    """Adam with the weight decay applied to the parameters directly."""

    @keywords
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)

    def _row(self, group: Mapping[str, Any]) -> Sequence[float]:
        return super()._row({**group, "decoupled_weight_decay": True})  # also after loading the state of an Adam
