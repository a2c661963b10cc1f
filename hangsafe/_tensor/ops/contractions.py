"""Products and distances that are written in terms of `matmul` and sums."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from hangsafe._tensor.ops import arguments
from hangsafe._tensor.ops.precision import in_full_precision
from hangsafe._tensor.ops.rearranging import broadcast_tensors
from hangsafe._tensor.ops.registry import export
from hangsafe._tensor.tensor import Tensor

Label = str | int  # a letter, or the place of a dimension within '...', counted from its end


def _product(op: str, first: Tensor, second: Tensor, ranks: tuple[int, int]) -> Tensor:
    if (first.ndim, second.ndim) != ranks or first.shape[:-2] != second.shape[:-2]:
        raise ValueError(
            f"{op}: got shapes {first.shape} and {second.shape}, expected {ranks[0]} and {ranks[1]} dimensions"
            f"{', with one batch size' if ranks[0] == 3 else ''}. `matmul` broadcasts."
        )
    return first @ second


@export
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return _product("mm", input, mat2, (2, 2))


@export
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return _product("bmm", input, mat2, (3, 3))


@export
def mv(input: Tensor, vec: Tensor) -> Tensor:
    return _product("mv", input, vec, (2, 1))


@export
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    return _product("dot", input, tensor, (1, 1))


def _plus(input: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """With `beta=0`, `input` may hold anything, NaN included."""
    if alpha != 1:
        product = product * alpha
    return product.add(input.expand(product.shape).to(product.dtype), alpha=beta) if beta else product


@export(inplace=True)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _plus(input, _product("addmm", mat1, mat2, (2, 2)), beta, alpha)


@export(inplace=True)
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _plus(input, _product("baddbmm", batch1, batch2, (3, 3)), beta, alpha)


@export(aliases="ger")
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    if (input.ndim, vec2.ndim) != (1, 1):
        raise ValueError(f"outer: got shapes {input.shape} and {vec2.shape}, expected two vectors")
    return input.unsqueeze(1) * vec2


@export
def kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    left, right = ((1,) * (rank - each.ndim) + each.shape for each in (input, other))
    blocks = input.reshape([n for size in left for n in (size, 1)]) * other.reshape(
        [n for size in right for n in (1, size)]
    )
    return blocks.reshape([a * b for a, b in zip(left, right, strict=True)])


@export
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        dim = input.shape.index(3) if 3 in input.shape else -1
    if input.ndim != other.ndim or input.size(dim) != 3 or other.size(dim) != 3:
        raise ValueError(f"cross: got shapes {input.shape} and {other.shape}, expected size 3 in dimension {dim}")
    return input.roll(-1, dim) * other.roll(1, dim) - input.roll(1, dim) * other.roll(-1, dim)


@export("hs")
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    pairs = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left: list[Label] = list(range(a.ndim))
    right: list[Label] = list(range(a.ndim, a.ndim + b.ndim))
    for first, second in zip(*pairs, strict=True):
        right[arguments.axis_of("tensordot", b, second)] = arguments.axis_of("tensordot", a, first)
    kept = [label for label in left + right if (label in left) != (label in right)]
    return _contracted("tensordot", [(a, left), (b, right)], kept)


def _labels(term: str, rank: int) -> list[Label]:
    before, dots, after = term.partition("...")
    return [*before, *(range(len(before + after) - rank, 0) if dots else ()), *after]


@export("hs")
def einsum(equation: str, *operands: Any) -> Tensor:
    """Multiplies the operands from left to right."""
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    term = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
    if not isinstance(equation, str) or not re.fullmatch(rf"{term}(,{term})*(->{term})?", equation.replace(" ", "")):
        raise ValueError(f"einsum: got {equation!r}, expected an equation such as 'bij,bjk->bik'")
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [(tensor, _labels(term, tensor.ndim)) for tensor, term in zip(tensors, inputs.split(","), strict=False)]
    if len(tensors) != inputs.count(",") + 1 or any(len(labels) != tensor.ndim for tensor, labels in terms):
        raise ValueError(f"einsum: got shapes {[each.shape for each in tensors]}, which do not fit {equation!r}")
    if not arrow:
        output = "..." + "".join(sorted(each for each in inputs if each.isalpha() and inputs.count(each) == 1))
    dotted = max(sum(isinstance(label, int) for label in labels) for _, labels in terms)
    kept = _labels(output, len(output.replace("...", "")) + dotted)
    if len(set(kept)) != len(kept) or not set(output) <= {*inputs, "."}:
        raise ValueError(f"einsum: got {equation!r}, expected an output of the inputs' letters, none twice")
    return _contracted("einsum", terms, kept)


def _contracted(op: str, terms: Sequence[tuple[Tensor, list[Label]]], kept: list[Label]) -> Tensor:
    sizes: dict[Label, int] = {}
    for tensor, labels in terms:
        for label, size in zip(labels, tensor.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise ValueError(f"{op}: got sizes {sizes[label]} and {size} for dimension {label!r}, expected one")
    out, labels = _distinct(*terms[0], sizes)
    for done, term in enumerate(terms[1:], 2):
        needed = {*kept, *(label for _, later in terms[done:] for label in later)}
        out, labels = _multiplied(out, labels, *_distinct(*term, sizes), needed, sizes)
    return _arranged(out, labels, kept).reshape([sizes.get(label, 1) for label in kept])


def _distinct(tensor: Tensor, labels: list[Label], sizes: dict[Label, int]) -> tuple[Tensor, list[Label]]:
    """Drops the dimensions of size 1, which broadcast, and takes the diagonal where a label comes twice."""
    labels = [label for label, size in zip(labels, tensor.shape, strict=True) if size != 1]
    tensor = tensor.reshape([sizes[label] for label in labels])
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        tensor = tensor.diagonal(0, *pair)
        labels = [label for axis, label in enumerate(labels) if axis not in pair] + repeated[:1]
    return tensor, labels


def _arranged(tensor: Tensor, labels: list[Label], wanted: list[Label]) -> Tensor:
    """Sums over the dimensions that are not `wanted`, and puts the others in that order."""
    if summed := [axis for axis, label in enumerate(labels) if label not in wanted]:
        tensor = tensor.sum(summed, dtype=tensor.dtype)
    left = [label for label in labels if label in wanted]
    return tensor.permute([left.index(label) for label in wanted if label in left])


def _multiplied(
    a: Tensor, left: list[Label], b: Tensor, right: list[Label], needed: set[Label], sizes: dict[Label, int]
) -> tuple[Tensor, list[Label]]:
    batch, inner = ([each for each in left if each in right and (each in needed) == keep] for keep in (True, False))
    rows = [label for label in left if label not in right and label in needed]
    columns = [label for label in right if label not in left and label in needed]

    def matrices(tensor: Tensor, labels: list[Label], down: list[Label], across: list[Label]) -> Tensor:
        shape = [math.prod(sizes[label] for label in group) for group in (batch, down, across)]
        return _arranged(tensor, labels, batch + down + across).reshape(shape)

    a, b = matrices(a, left, rows, inner), matrices(b, right, inner, columns)
    labels = batch + rows + columns
    product = a @ b if inner else a * b
    return product.reshape([sizes[label] for label in labels]), labels


@export("F")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = einsum("...i,oij,...j->...o", input1, weight, input2)
    return out if bias is None else out + bias.to(out.dtype)


@export("Tensor")
@in_full_precision
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return (input - other).norm(p)


@export("hs")
@in_full_precision
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """Always from the differences, which takes memory for all of them."""
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ValueError(f"cdist: got shapes {x1.shape} and {x2.shape}, expected (..., P, M) and (..., R, M)")
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)


@export("hs F")
@in_full_precision
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return (x1 - x2 + eps).norm(p, -1, keepdim)


@export("hs F")
@in_full_precision
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (each / each.norm(2, dim, True).clamp(min=eps) for each in broadcast_tensors(x1, x2))
    return (a * b).sum(dim)
