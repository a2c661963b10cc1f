"""Metrics that add up on the device. `update` never waits for a GPU and can be captured; `compute` reads the result."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import hangsafe as hs
from hangsafe._base import capturing, membership
from hangsafe._base.checks import keywords, type_name
from hangsafe._tensor.tensor import Tensor

__all__ = ["Mean", "Accuracy", "MeanIoU"]


class _Metric:
    """Sums in float64, which holds counts exactly. They move to the device of what is added."""

    def __init__(self, size: int) -> None:
        self._sums = hs.zeros(size, dtype=hs.float64)

    def reset(self) -> None:
        self._sums.zero_()

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if getattr(state_dict.get("sums"), "shape", None) != self._sums.shape:
            raise ValueError(f"{type(self).__name__}.load_state_dict: expected 'sums' of shape {self._sums.shape}")
        self._sums.copy_(hs.as_tensor(state_dict["sums"]))

    def _add(self, amounts: Tensor) -> None:
        device = amounts.device
        capturing.repeat(lambda: self._move_to(device))  # which runs it outside a captured step
        capturing.depends_on(self, "_sums")
        self._sums.add_(amounts.double())

    def _move_to(self, device: hs.device) -> None:
        if self._sums.device != device:
            self._sums = self._sums.to(device)

    def _read(self, all_ranks: bool) -> np.ndarray[Any, Any]:
        sums = hs.tensor(self._sums.numpy())
        if all_ranks and membership.rank_and_size()[1] > 1:
            hs.dist.all_reduce(sums)
        return sums.numpy()


class Mean(_Metric):
    """The mean of every value given, such as each step's loss."""

    def __init__(self) -> None:
        super().__init__(2)

    def update(self, value: Tensor | float, weight: float = 1.0) -> None:
        if not isinstance(value, Tensor):
            value = hs.tensor(value, hs.float64, self._sums.device)
        total = value.detach().double().sum() * weight
        self._add(hs.stack([total, hs.full_like(total, value.numel() * weight)]))

    def compute(self, all_ranks: bool = False) -> float:
        total, count = self._read(all_ranks)
        return float(total / count) if count else math.nan


def _check_labels(owner: str, scores: Tensor, labels: Tensor) -> None:
    for given in (scores, labels):
        if not isinstance(given, Tensor):
            raise TypeError(f"{owner}.update: got {type_name(given)}, expected a hangsafe Tensor")
    if scores.ndim < 2 or labels.shape != scores.shape[:1] + scores.shape[2:] or labels.is_floating_point():
        raise ValueError(
            f"{owner}: got scores of shape {scores.shape} and {labels.dtype} labels of shape {labels.shape}, "
            "expected (N, C, ...) and integers of shape (N, ...)"
        )


def _refuse_strays(owner: str, count: float) -> None:
    if count:
        raise ValueError(f"{owner}: {count:.0f} labels were neither a class number nor the ignore_index")


class Accuracy(_Metric):
    """The share of labels that are among the `top_k` best scores. A tie goes to the lower class; NaN is wrong."""

    @keywords
    def __init__(self, top_k: int = 1, ignore_index: int = -100) -> None:
        if not isinstance(top_k, int) or top_k < 1:
            raise ValueError(f"Accuracy: got top_k={top_k!r}, expected an int that is 1 or more")
        super().__init__(3)
        self._top_k, self._ignored = top_k, ignore_index

    @keywords
    def update(self, scores: Tensor, labels: Tensor) -> None:
        _check_labels("Accuracy", scores, labels)
        scores, labels, count = scores.detach(), labels.long().unsqueeze(1), scores.shape[1]
        classes = hs.arange(count, device=scores.device).reshape(count, *[1] * (scores.ndim - 2))
        own = scores.gather(1, labels.clamp(0, count - 1))
        behind = (scores < own) | ((scores == own) & (classes > labels))
        counted = labels != self._ignored
        right = (behind.sum(1, keepdim=True) >= count - self._top_k) & counted
        strays = counted & ((labels < 0) | (labels >= count))
        self._add(hs.stack([right.sum(), counted.sum(), strays.sum()]))

    def compute(self, all_ranks: bool = False) -> float:
        right, count, strays = self._read(all_ranks)
        _refuse_strays("Accuracy", strays)
        return float(right / count) if count else math.nan


class MeanIoU(_Metric):
    """Intersection over union, of all pixels so far, averaged over the classes that were present or predicted."""

    @keywords
    def __init__(self, num_classes: int, ignore_index: int = 255) -> None:
        if not isinstance(num_classes, int) or num_classes < 1:
            raise ValueError(f"MeanIoU: got num_classes={num_classes!r}, expected an int that is 1 or more")
        super().__init__(num_classes**2 + 1)  # the confusion matrix, then the labels that are no class
        self._classes, self._ignored = num_classes, ignore_index

    @keywords
    def update(self, scores: Tensor, labels: Tensor) -> None:
        _check_labels("MeanIoU", scores, labels)
        classes = self._classes
        if scores.shape[1] != classes:
            raise ValueError(f"MeanIoU: got scores for {scores.shape[1]} classes, expected {classes}")
        labels = labels.long()
        cells = hs.where((labels >= 0) & (labels < classes), labels * classes + scores.detach().argmax(1), classes**2)
        # Each image has its own counts, so that a GPU's atomic additions are spread out.
        rows = len(labels), math.prod(labels.shape[1:])
        weights, index = (labels != self._ignored).long().reshape(rows)._array, cells.reshape(rows)._array
        self._add(Tensor(index.backend.scatter_add(weights, 1, index, classes**2 + 1)).sum(0))

    def per_class(self, all_ranks: bool = False) -> list[float]:
        """NaN for a class that was neither present nor predicted."""
        sums = self._read(all_ranks)
        _refuse_strays("MeanIoU", sums[-1])
        confusion = sums[:-1].reshape(self._classes, self._classes)
        shared = confusion.diagonal()
        unions = confusion.sum(0) + confusion.sum(1) - shared
        return [float(both / either) if either else math.nan for both, either in zip(shared, unions, strict=True)]

    def compute(self, all_ranks: bool = False) -> float:
        present = [score for score in self.per_class(all_ranks) if not math.isnan(score)]
        return sum(present) / len(present) if present else math.nan
