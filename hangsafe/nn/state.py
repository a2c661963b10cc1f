"""Checks a whole state dict before any of it is copied, so that one that does not fit changes nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import hangsafe as hs
from hangsafe._tensor.tensor import Tensor


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def as_saved_tensor(value: Any) -> Tensor:
    """A tensor from a tensor, or from anything that NumPy reads as an array of numbers."""
    if isinstance(value, Tensor):
        return value.detach()
    values = np.asarray(value)
    if values.dtype.kind not in "biuf":
        got = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise TypeError(f"got {got}, expected a tensor or a NumPy array of numbers")
    return hs.tensor(values)


def load(owner: str, targets: Mapping[str, Tensor], state: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: got {type(state).__name__}, expected a dict of tensors or NumPy arrays")
    # Many published checkpoints are older than batch norm's counter, and PyTorch takes them too.
    missing = [key for key in targets if key not in state and key.rpartition(".")[2] != "num_batches_tracked"]
    unexpected = [key for key in state if key not in targets]
    problems = []
    if strict:
        problems += [f"missing {key!r}: expected shape {tuple(targets[key].shape)}" for key in missing]
        problems += [f"unexpected {key!r}: {_describe(state[key])}" for key in unexpected]

    copies = []
    for key, target in targets.items():
        if key in state:
            try:
                copies.append((target, _source(state[key], target)))
            except (TypeError, ValueError, RuntimeError) as error:
                problems.append(f"{key!r}: {error}")
    if problems:
        heading = f"load_state_dict: the state does not fit {owner}, which is unchanged:"
        raise RuntimeError("\n  ".join([heading, *problems]))

    with hs.no_grad():
        for target, source in copies:
            target.copy_(source)
    return IncompatibleKeys(missing, unexpected)


def _source(value: Any, target: Tensor) -> Tensor:
    source = as_saved_tensor(value)
    if target.shape == () and source.shape == (1,):  # some writers cannot store a scalar
        return source.reshape(())
    if source.shape != target.shape:
        raise ValueError(f"got shape {tuple(source.shape)}, expected {tuple(target.shape)}")
    return source


def _describe(value: Any) -> str:
    return f"got shape {tuple(value.shape)}" if hasattr(value, "shape") else f"got {type(value).__name__}"
