"""Weight and spectral normalisation, as hooks that set a module's weight before each call."""

from __future__ import annotations

from typing import Any, TypeVar

import hangsafe as hs
from hangsafe._base.checks import keywords
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn import functional as F
from hangsafe.nn.layers import _ConvTransposeNd
from hangsafe.nn.module import Module
from hangsafe.nn.parameter import Parameter

M = TypeVar("M", bound=Module)


def lengths(weight: Tensor, dim: int | None) -> Tensor:
    """The norm over every axis but `dim`. As in PyTorch, -1 means none."""
    if dim is None or dim == -1:
        return weight.square().sum().sqrt()
    others = [axis for axis in range(weight.ndim) if axis != dim % weight.ndim]
    return weight.square().sum(others, keepdim=True).sqrt() if others else weight.abs()


def output_axis(module: Module, dim: int | None) -> int:
    return int(isinstance(module, _ConvTransposeNd)) if dim is None else dim


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def unit_vectors(matrix: Tensor, eps: float) -> list[Tensor]:
    return [F.normalize(matrix.new_empty(size).normal_(), dim=0, eps=eps) for size in matrix.shape]


def largest_singular_value(matrix: Tensor, u: Tensor, v: Tensor, rounds: int, eps: float, v_first: bool) -> Tensor:
    """Improves the singular vectors in place first."""
    with hs.no_grad(), hs.autocast(matrix.device.type, enabled=False):
        halves = [(u, matrix, v), (v, matrix.t(), u)]
        for target, side, source in (halves[::-1] if v_first else halves) * rounds:
            target.copy_(F.normalize(side @ source, dim=0, eps=eps))
    # Cloned, because a GAN calls the module again before the backward pass.
    return (u.clone() * (matrix @ v.clone())).sum()


class _Hook:
    parts: tuple[str, ...]

    def __init__(self, name: str, dim: Any) -> None:
        self.name, self.dim = name, dim

    def compute(self, module: Module, trains: bool) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute(module, module.training))

    def attach(self, module: M) -> M:
        delattr(module, self.name)
        setattr(module, self.name, self.compute(module, False).detach())
        module.register_forward_pre_hook(self)
        return module


class WeightNorm(_Hook):
    parts = ("_g", "_v")

    def compute(self, module: Module, trains: bool) -> Tensor:
        length, direction = (getattr(module, self.name + part) for part in self.parts)
        return direction * (length / lengths(direction, self.dim))


class SpectralNorm(_Hook):
    parts = ("_orig", "_u", "_v")

    def __init__(self, name: str, dim: int, n_power_iterations: int, eps: float) -> None:
        super().__init__(name, dim)
        self.n_power_iterations, self.eps = n_power_iterations, eps

    def compute(self, module: Module, trains: bool) -> Tensor:
        weight, u, v = (getattr(module, self.name + part) for part in self.parts)
        rounds = self.n_power_iterations * trains
        return weight / largest_singular_value(as_matrix(weight, self.dim), u, v, rounds, self.eps, v_first=True)


@keywords
def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    weight = module.get_parameter(name).detach()
    module.register_parameter(f"{name}_g", Parameter(lengths(weight, dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    return WeightNorm(name, dim).attach(module)


@keywords
def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    weight, dim = module.get_parameter(name), output_axis(module, dim)
    module.register_parameter(f"{name}_orig", weight)
    for part, vector in zip("uv", unit_vectors(as_matrix(weight, dim), eps), strict=True):
        module.register_buffer(f"{name}_{part}", vector)
    SpectralNorm(name, dim, n_power_iterations, eps).attach(module)
    setattr(module, name, weight.detach())  # so that initialising `module.weight.data` still reaches the parameter
    return module


def _remove(kind: type[_Hook], module: M, name: str) -> M:
    for key, hook in module._forward_pre_hooks.items():
        if isinstance(hook, kind) and hook.name == name:
            weight = hook.compute(module, False)
            del module._forward_pre_hooks[key]
            for part in ("", *hook.parts):
                delattr(module, name + part)
            module.register_parameter(name, Parameter(weight))
            return module
    raise ValueError(f"{type(module).__name__} has no {kind.__name__} on {name!r}")


def remove_weight_norm(module: M, name: str = "weight") -> M:
    return _remove(WeightNorm, module, name)


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    return _remove(SpectralNorm, module, name)
