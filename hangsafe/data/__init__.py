"""Data sets, transforms and the loader. `docs/data.md` is the manual."""

from hangsafe.data import transforms
from hangsafe.data.collate import default_collate
from hangsafe.data.datasets import Arrays, Dataset, Subset
from hangsafe.data.folders import ImageFolder, ImageMaskPairs
from hangsafe.data.images import read_image
from hangsafe.data.loader import DataLoader
from hangsafe.data.loading import get_worker_info
from hangsafe.data.recordio import ImageRecords, RecordIO
from hangsafe.data.small_images import CIFAR10, MNIST, read_idx

__all__ = [
    "DataLoader",
    "default_collate",
    "get_worker_info",
    "Dataset",
    "Arrays",
    "Subset",
    "ImageFolder",
    "ImageMaskPairs",
    "CIFAR10",
    "MNIST",
    "RecordIO",
    "ImageRecords",
    "read_idx",
    "read_image",
    "transforms",
]
