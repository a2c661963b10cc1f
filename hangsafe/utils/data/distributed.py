"""A sampler that gives each rank its share."""

from __future__ import annotations

from collections.abc import Iterator, Sized

import numpy as np

import hangsafe as hs
from hangsafe._base.checks import keywords
from hangsafe.utils.data.sampler import Sampler


class DistributedSampler(Sampler[int]):
    """Call `set_epoch` before each epoch, or every epoch has the same order."""

    @keywords
    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = hs.dist.get_world_size() if num_replicas is None else num_replicas
        self.rank = hs.dist.get_rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(
                f"DistributedSampler: got rank={self.rank}, expected one from 0 to {self.num_replicas - 1}"
            )
        self.dataset, self.shuffle, self.seed, self.drop_last, self.epoch = dataset, shuffle, seed, drop_last, 0
        self.num_samples = len(dataset) // self.num_replicas if drop_last else -(-len(dataset) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        order = np.arange(len(self.dataset))
        if self.shuffle:  # the ranks agree even if their NumPy releases differ
            order = np.random.PCG64([self.seed % 2**64, self.epoch]).random_raw(len(order)).argsort(kind="stable")
        return iter(np.resize(order, self.total_size)[self.rank :: self.num_replicas].tolist())

    def __len__(self) -> int:
        return self.num_samples
