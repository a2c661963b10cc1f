"""`hs.data.DataLoader`, less the conveniences that a PyTorch script would not expect."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hangsafe import data
from hangsafe._base import trees
from hangsafe._device import backends
from hangsafe.data.collate import Kept
from hangsafe.data.loader import _to_tensors
from hangsafe.data.loading import is_stream
from hangsafe.utils.data.sampler import Sampler


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks samples into tensors."""
    return _to_tensors(backends.get("cpu"), False, data.default_collate(batch))


def _keeping_arrays(collate: Callable[[Any], Any], samples: Any) -> Any:
    leaves, structure = trees.flatten(collate(samples))
    return trees.unflatten(structure, [Kept(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves])


class DataLoader(data.DataLoader):
    """Every rank gets all the data unless a sampler divides it, and what a `collate_fn` returns is not converted."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"world_size": 1, **kwargs})
        self._moves_tensors = kwargs.get("device") is not None
        self.collate_fn = self._collate or default_collate
        if self.sampler is None and self.batch_sampler is None and not is_stream(self.dataset):
            self.sampler = _OwnOrder(self)

    def _collate_function(self) -> Callable[[Any], Any] | None:
        return None if self.collate_fn is default_collate else functools.partial(_keeping_arrays, self.collate_fn)


class _OwnOrder(Sampler[int]):
    """For scripts that ask `len(loader.sampler)`."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = weakref.ref(loader)  # so that dropping the loader ends its workers
        self.data_source = loader.dataset

    def __iter__(self) -> Iterator[int]:
        loader = self._loader()
        return iter(range(len(self)) if loader is None else loader._own_order().tolist())

    def __len__(self) -> int:
        loader = self._loader()
        return len(self.data_source) if loader is None else loader._samples_per_rank()

    def __reduce__(self) -> tuple[Any, ...]:
        return _OwnOrder.__new__, (_OwnOrder,), (self._loader(), self.data_source)

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        self._loader, self.data_source = weakref.ref(state[0]), state[1]
