"""All of a model's parameters as one vector."""

from __future__ import annotations

from collections.abc import Iterable

import hangsafe as hs
from hangsafe._tensor.tensor import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return hs.cat([parameter.flatten() for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """As in PyTorch, the parameters then share the vector's memory."""
    parameters = list(parameters)
    for parameter, part in zip(parameters, vec.detach().split([each.numel() for each in parameters]), strict=True):
        parameter.data = part.view_as(parameter)
