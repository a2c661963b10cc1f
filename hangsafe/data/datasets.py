"""What a data set is, and those that need no files."""

from __future__ import annotations

import bisect
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from types import GenericAlias
from typing import Any

import numpy as np

from hangsafe._base.checks import type_name
from hangsafe.data.collate import as_array

Path = str | os.PathLike[str]
Transform = Callable[..., Any]


class Dataset:
    """An optional base class. The loader takes anything that has `__len__` and `__getitem__`, or else `__iter__`."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __add__(self, other: Any) -> ConcatDataset:
        return ConcatDataset([self, other])

    def _source(self, index: int) -> str:
        """Where a sample comes from, for reports and errors."""
        return ""

    def _batch(self, indices: np.ndarray[Any, Any]) -> Any:
        """What collating these samples would give, or None if there is no quicker way to get that."""
        return None


class IterableDataset(Dataset):
    """A data set that is read by `__iter__`, even if it also has `__getitem__`."""


def check_transforms(owner: str, *transforms: Transform | None) -> None:
    for transform in transforms:
        if isinstance(transform, type) and "__call__" in dir(transform):
            raise TypeError(f"{owner}: got the class {transform.__name__}, expected {transform.__name__}(...)")
        if transform is not None and not callable(transform):
            advice = ": join several with transforms.Compose" if isinstance(transform, (list, tuple)) else ""
            raise TypeError(f"{owner}: got {type_name(transform)} as a transform, expected a function{advice}")


def describe(dataset: Any, index: Any) -> str:
    """Such as "sample 17 (cats/tom.jpg)"."""
    source = _source_of(dataset, index)
    return f"sample {index} ({source})" if source else f"sample {index}"


def _source_of(dataset: Any, index: Any) -> str:
    try:
        if isinstance(dataset, Dataset):
            return dataset._source(index)
        # PyTorch's Subset, and torchvision's ImageFolder.
        if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
            return _source_of(dataset.dataset, dataset.indices[index])
        if isinstance(getattr(dataset, "samples", None), list) and hasattr(dataset, "class_to_idx"):
            return str(dataset.samples[index][0])
    except (LookupError, TypeError):
        pass  # a bad index is for the data set itself to refuse
    return ""


def whole_batch(dataset: Any, indices: Sequence[Any]) -> Any:
    """A batch in one go, unless a subclass has changed what a sample is."""
    if not isinstance(dataset, Dataset):
        return None
    owner = next(kind for kind in type(dataset).__mro__ if "_batch" in vars(kind))
    if getattr(type(dataset), "__getitem__", None) is not getattr(owner, "__getitem__", NotImplemented):
        return None
    return dataset._batch(np.asarray(indices))


class Arrays(Dataset):
    """Sample i is row i of each array."""

    def __init__(self, *arrays: Any) -> None:
        self.arrays = [np.asarray(as_array(array)) for array in arrays]
        if len({array.shape[:1] for array in self.arrays}) != 1 or self.arrays[0].ndim == 0:
            shapes = [array.shape for array in self.arrays]
            raise ValueError(f"Arrays: got the shapes {shapes}, expected one or more arrays of the same length")

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(array[index] for array in self.arrays)

    def _batch(self, indices: np.ndarray[Any, Any]) -> Any:
        if any(array.dtype.kind not in "biuf" for array in self.arrays):
            return None
        return [array[indices] for array in self.arrays]


class Subset(Dataset):
    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset = dataset
        given = list(as_array(indices))
        if given and isinstance(given[0], (bool, np.bool_)):  # which would count as samples 0 and 1
            raise TypeError("Subset: got bools, expected indices, such as np.flatnonzero(chosen)")
        self.indices = np.array([operator.index(index) for index in given], np.int64)
        outside = self.indices[(self.indices < -len(dataset)) | (self.indices >= len(dataset))]
        if outside.size:
            raise IndexError(f"Subset: got the index {outside[0]}, but the data set has {len(dataset)} samples")

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]

    def _source(self, index: int) -> str:
        return _source_of(self.dataset, int(self.indices[index]))

    def _batch(self, indices: np.ndarray[Any, Any]) -> Any:
        return whole_batch(self.dataset, self.indices[indices])


class ConcatDataset(Dataset):
    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset: got no data sets, expected at least one")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def _find(self, index: int) -> tuple[Any, int]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: got the index {index}, but it has {len(self)} samples")
        index %= len(self)
        number = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[number], index - (self.cumulative_sizes[number - 1] if number else 0)

    def __getitem__(self, index: int) -> Any:
        dataset, index = self._find(index)
        return dataset[index]

    def _source(self, index: int) -> str:
        return _source_of(*self._find(index))
