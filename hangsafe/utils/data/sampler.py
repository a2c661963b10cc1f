"""Orders in which to read a data set."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np

from hangsafe._base.checks import keywords
from hangsafe.data import randomness

T = TypeVar("T", covariant=True)


def _positive(owner: object, name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{type(owner).__name__}: got {name}={value!r}, expected a whole number that is 1 or more")
    return int(value)


class Sampler(Generic[T]):
    """A subclass defines `__iter__` and `__len__`."""

    def __init__(self, data_source: Sized | None = None) -> None:
        pass

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__()")


class SequentialSampler(Sampler[int]):
    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    @keywords
    def __init__(
        self, data_source: Sized, replacement: bool = False, num_samples: int | None = None, generator: Any = None
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        _positive(self, "num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        numbers, size = randomness.numbers(self.generator), len(self.data_source)
        for start in range(0, len(self), size):
            order = numbers.integers(size, size=size) if self.replacement else numbers.permutation(size)
            yield from order[: len(self) - start].tolist()

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    @keywords
    def __init__(self, indices: Sequence[int], generator: Any = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[place] for place in randomness.numbers(self.generator).permutation(len(self)).tolist())

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    @keywords
    def __init__(self, weights: Any, num_samples: int, replacement: bool = True, generator: Any = None) -> None:
        self.weights = np.asarray(weights, np.float64)
        self.num_samples, self.replacement = _positive(self, "num_samples", num_samples), replacement
        self.generator = generator
        if self.weights.ndim != 1 or not (self.weights >= 0).all() or not 0 < self.weights.sum() < np.inf:
            raise ValueError(
                "WeightedRandomSampler: expected one finite weight of 0 or more for each sample, not all 0"
            )
        if not replacement and num_samples > (possible := np.count_nonzero(self.weights)):
            raise ValueError(
                f"WeightedRandomSampler: got num_samples={num_samples} without replacement, expected at most {possible}"
            )

    def __iter__(self) -> Iterator[int]:
        weights, numbers = np.asarray(self.weights, np.float64), randomness.numbers(self.generator)
        return iter(numbers.choice(len(weights), len(self), self.replacement, weights / weights.sum()).tolist())

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    @keywords
    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = sampler, _positive(self, "batch_size", batch_size), drop_last

    def __iter__(self) -> Iterator[list[int]]:
        order = iter(self.sampler)
        while len(batch := list(itertools.islice(order, self.batch_size))) >= (
            self.batch_size if self.drop_last else 1
        ):
            yield batch

    def __len__(self) -> int:
        count = len(self.sampler)  # type: ignore[arg-type]
        return count // self.batch_size if self.drop_last else -(-count // self.batch_size)
