"""Data sets, samplers and the loader under PyTorch's names, with its behaviour. `hs.data` has the rest."""

from typing import TYPE_CHECKING

from hangsafe._base import missing
from hangsafe.data.loading import get_worker_info
from hangsafe.utils.data import dataloader, dataset, distributed, sampler
from hangsafe.utils.data.dataloader import DataLoader, default_collate
from hangsafe.utils.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from hangsafe.utils.data.distributed import DistributedSampler
from hangsafe.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "dataloader",
    "dataset",
    "distributed",
    "sampler",
    "DataLoader",
    "default_collate",
    "get_worker_info",
    "Dataset",
    "IterableDataset",
    "TensorDataset",
    "ConcatDataset",
    "ChainDataset",
    "Subset",
    "random_split",
    "Sampler",
    "SequentialSampler",
    "RandomSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
    "BatchSampler",
    "DistributedSampler",
]

if not TYPE_CHECKING:  # so that a type checker still reports unknown names
    __getattr__ = missing.getattr_for(__name__)
