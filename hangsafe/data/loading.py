"""Turns a plan for an epoch into batches of arrays. This runs in a worker, or with none in the caller's thread."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hangsafe.data import randomness
from hangsafe.data.collate import default_collate
from hangsafe.data.datasets import IterableDataset, describe, whole_batch
from hangsafe.engine import _add_note

COLLATING = -1


@dataclass
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


worker_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its `id`, `num_workers`, `seed` and `dataset`. Elsewhere, None."""
    return worker_info


def is_stream(dataset: Any) -> bool:
    """Whether samples come from iterating, not from indexing. PyTorch's IterableDataset inherits a `__getitem__`."""
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data is not None and isinstance(dataset, torch_data.IterableDataset):
        return True
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


class Plan(NamedTuple):
    seed: str
    batches: Sequence[tuple[int, Sequence[Any]]] | None  # each one's number and indices; None for a stream


class Recipe(NamedTuple):
    dataset: Any
    collate: Callable[[list[Any]], Any] | None
    batch_size: int | None  # for a stream
    drop_last: bool
    batched: bool

    def batches(self, plan: Plan, announce: Callable[[int, Any], None]) -> Iterator[tuple[Any, int]]:
        """Each batch with its size. `announce` is told each sample's place in the batch and its index beforehand."""
        if plan.batches is None:
            yield from self._streamed(plan.seed, announce)
            return
        for number, indices in plan.batches:
            seed = f"{plan.seed} {number}"
            if worker_info is not None:
                randomness.seed_process(seed)
            with randomness.seeded(seed):
                batch = self._indexed(indices, announce)
            yield batch, len(indices)

    def _indexed(self, indices: Sequence[Any], announce: Callable[[int, Any], None]) -> Any:
        announce(0, indices[0])
        if self.batched and self.collate is None and (batch := whole_batch(self.dataset, indices)) is not None:
            return batch
        indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
        if self.batched and _needs_whole_batches(self.dataset):
            samples = self.dataset.__getitems__(indices)
        else:
            samples = []
            for place, index in enumerate(indices):
                announce(place, index)
                try:
                    samples.append(self.dataset[index])
                except Exception as error:
                    _add_note(error, f"hangsafe: while loading {describe(self.dataset, index)}")
                    raise
        announce(COLLATING, indices[0])
        return self._joined(samples)

    def _streamed(self, seed: str, announce: Callable[[int, Any], None]) -> Iterator[tuple[Any, int]]:
        size, stream = self.batch_size or 1, iter(self.dataset)
        for first in itertools.count(0, size):
            samples: list[Any] = []
            with randomness.seeded(f"{seed} {first}"):
                announce(first, first)
                for sample in itertools.islice(stream, size):
                    samples.append(sample)
                    announce(first + len(samples), first + len(samples))
            if not samples or (self.drop_last and len(samples) < size):
                return
            announce(COLLATING, first)
            yield self._joined(samples), len(samples)

    def _joined(self, samples: list[Any]) -> Any:
        if self.batched:
            return (self.collate or default_collate)(samples)
        return self.collate(samples[0]) if self.collate else samples[0]


def _needs_whole_batches(dataset: Any) -> bool:
    """PyTorch's Subset has `__getitems__` only to pass it on, and going by samples tells which one is stuck."""
    torch_data = sys.modules.get("torch.utils.data")
    while torch_data is not None and type(dataset) is torch_data.Subset:
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))
