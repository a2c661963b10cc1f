"""Weight and spectral normalisation, as parametrizations."""

from __future__ import annotations

from typing import Any, TypeVar

from hangsafe._base.checks import keywords
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import functional as F
from hangsafe.nn.module import Module
from hangsafe.nn.utils import weights
from hangsafe.nn.utils.parametrize import register_parametrization

M = TypeVar("M", bound=Module)
_FIRST_ROUNDS = 15


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        self.dim = dim

    def forward(self, length: Tensor, direction: Tensor) -> Tensor:
        return direction * (length / weights.lengths(direction, self.dim))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return weights.lengths(weight, self.dim), weight


class _SpectralNorm(Module):
    _u: Tensor
    _v: Tensor

    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            for name, vector in zip(
                ("_u", "_v"), weights.unit_vectors(weights.as_matrix(weight, dim), eps), strict=True
            ):
                self.register_buffer(name, vector)
            self._norm(weight.detach(), _FIRST_ROUNDS)

    def _norm(self, weight: Tensor, rounds: int) -> Tensor:
        matrix = weights.as_matrix(weight, self.dim)
        return weights.largest_singular_value(matrix, self._u, self._v, rounds, self.eps, v_first=False)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return F.normalize(weight, dim=0, eps=self.eps)
        return weight / self._norm(weight, self.n_power_iterations * self.training)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def _take_old_keys(name: str, module: Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for number, part in enumerate("gv"):
        if f"{prefix}{name}_{part}" in state:
            state[f"{prefix}parametrizations.{name}.original{number}"] = state.pop(f"{prefix}{name}_{part}")


@keywords
def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """It also loads the state of `nn.utils.weight_norm`."""
    module.register_load_state_dict_pre_hook(lambda *args: _take_old_keys(name, *args))
    return register_parametrization(module, name, _WeightNorm(dim))


@keywords
def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    norm = _SpectralNorm(getattr(module, name), n_power_iterations, weights.output_axis(module, dim), eps)
    return register_parametrization(module, name, norm)
