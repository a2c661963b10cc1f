"""Norms and products, under PyTorch's `linalg` names. Nothing here factorises a matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hangsafe._base import missing
from hangsafe._base.checks import keywords
from hangsafe._device.dtypes import DType
from hangsafe._tensor.ops import arguments
from hangsafe._tensor.ops.arguments import Dims
from hangsafe._tensor.ops.products import matmul
from hangsafe._tensor.tensor import Tensor

__all__ = ["cross", "matmul", "matrix_norm", "norm", "vector_norm"]


@keywords
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    return x.norm(ord, dim, keepdim, dtype=dtype)


@keywords
def matrix_norm(
    A: Tensor, ord: float | str = "fro", dim: Dims = (-2, -1), keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    if len(arguments.axes("matrix_norm", dim, A.ndim)) != 2:
        raise ValueError(f"matrix_norm: got dim={dim} for shape {A.shape}, expected two dimensions")
    if ord != "fro":
        raise NotImplementedError(f"matrix_norm: ord={ord!r} is not supported, only 'fro'. See also vector_norm.")
    return A.norm(2, dim, keepdim, dtype=dtype)


@keywords
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """An `ord` over two dimensions means a matrix norm."""
    axes = arguments.axes("norm", dim, input.ndim)
    if isinstance(ord, str) or (ord is not None and len(axes) > 1):
        return matrix_norm(input, ord, axes, keepdim, dtype=dtype)
    return input.norm(ord, axes, keepdim, dtype=dtype)


@keywords
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return input.cross(other, dim)


if not TYPE_CHECKING:  # so that a type checker still reports unknown names
    __getattr__ = missing.getattr_for(__name__)
