"""Data sets made of tensors or of other data sets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import hangsafe as hs
from hangsafe._base.checks import keywords, type_name
from hangsafe._tensor.tensor import Tensor
from hangsafe.data import randomness
from hangsafe.data.datasets import ConcatDataset, Dataset, IterableDataset, Subset

__all__ = ["Dataset", "IterableDataset", "TensorDataset", "ConcatDataset", "ChainDataset", "Subset", "random_split"]


class TensorDataset(Dataset):
    """Sample i is row i of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"TensorDataset: got {type_name(tensor)}, expected tensors. hs.data.Arrays takes arrays"
                )
        if len({len(tensor) for tensor in tensors}) != 1:
            shapes = [tensor.shape for tensor in tensors]
            raise ValueError(f"TensorDataset: got the shapes {shapes}, expected one or more tensors of the same length")
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def _batch(self, indices: np.ndarray[Any, Any]) -> Any:
        return [tensor[hs.tensor(indices)] for tensor in self.tensors]


class ChainDataset(IterableDataset):
    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


@keywords
def random_split(dataset: Any, lengths: Sequence[int | float], generator: Any = None) -> list[Subset]:
    """`lengths` are counts, or shares that add up to 1."""
    total, counts = len(dataset), [int(length) for length in lengths]
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * share) for share in lengths]
        for number in range(total - sum(counts)):
            counts[number % len(counts)] += 1
    if sum(counts) != total or min(counts) < 0:
        raise ValueError(f"random_split: got lengths {list(lengths)}, expected them to add up to {total} or to 1")
    order = randomness.numbers(generator).permutation(total)
    return [Subset(dataset, part.tolist()) for part in np.split(order, np.cumsum(counts)[:-1])]
