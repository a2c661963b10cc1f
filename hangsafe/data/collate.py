"""Joins samples into a batch of NumPy arrays, which the loader then turns into tensors."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from PIL import Image

import hangsafe as hs
from hangsafe._tensor.tensor import Tensor


def as_array(value: Any) -> Any:
    """Our tensors and PyTorch's as arrays. Anything else is returned as it is."""
    if isinstance(value, Tensor):
        return value.numpy()
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return value


class Kept:
    """A part of a batch that the loader hands out as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


def has_no_array(value: object) -> bool:
    """Whether it is a tensor that would come back from NumPy with another type or on another device."""
    return isinstance(value, Tensor) and (value.dtype is hs.bfloat16 or value.is_cuda)


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def channels_first(pixels: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """(N, H, W) or (N, H, W, C) as (N, C, H, W), with no copy."""
    return np.moveaxis(pixels[..., None] if pixels.ndim == 3 else pixels, 3, 1)


def default_collate(samples: Sequence[Any]) -> Any:
    """Stacks arrays, tensors, numbers and Pillow images, also inside tuples, lists and dicts. The rest become lists."""
    first = samples[0]
    if 0 < sum(sample is None for sample in samples) < len(samples):
        raise TypeError("only some samples of a batch are or hold None: give each a value, or pass a collate_fn")
    if isinstance(first, Image.Image):
        _check_alike("channels", [len(image.getbands()) for image in samples], "convert each, as by .convert('RGB')")
        advice = "give them one size with a transform, such as Resize or RandomResizedCrop"
        return channels_first(_stack([np.asarray(image) for image in samples], advice))
    if isinstance(first, Mapping):
        _check_alike("keys", [set(sample) for sample in samples], "give each the same")
        return {key: default_collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, (tuple, list)):
        _check_alike("lengths", [len(sample) for sample in samples], "pad them, or pass a collate_fn")
        fields = [default_collate(field) for field in zip(*samples, strict=True)]
        return first._make(fields) if hasattr(first, "_make") else fields
    if has_no_array(first):
        return hs.stack(list(samples))
    if isinstance(first, (Number, np.bool_)) or is_numeric(as_array(first)):
        return _stack([np.asarray(as_array(sample)) for sample in samples], "pad them, or pass a collate_fn")
    return list(samples)


def _stack(arrays: list[np.ndarray[Any, Any]], advice: str) -> np.ndarray[Any, Any]:
    _check_alike("shapes", [array.shape for array in arrays], advice)
    return np.stack(arrays)


def _check_alike(what: str, values: list[Any], advice: str) -> None:
    for value in values:
        if value != values[0]:
            raise ValueError(f"the samples of a batch have different {what}, {values[0]} and {value}: {advice}")
