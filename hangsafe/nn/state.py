"""Loading a state dict. All of it is checked before any is copied, so that one that does not fit changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import hangsafe as hs
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn.parameter import Parameter

EXTRA = "_extra_state"
_LATER = "writes put off"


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


def load(root: Any, state: Mapping[str, Any], strict: bool, assign: bool, is_plain: bool) -> IncompatibleKeys:
    """`is_plain` says that no module has its own way to load, which could look at what has been copied so far."""
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: got {type(state).__name__}, expected a dict of tensors or NumPy arrays")
    keys, faults = IncompatibleKeys([], []), list[str]()
    writes: list[Callable[[], object]] = []
    metadata = getattr(state, "_metadata", {})

    def visit(module: Any, entries: dict[str, Any], prefix: str) -> None:
        own = {**metadata.get(prefix[:-1], {}), "assign_to_params_buffers": assign}
        if is_plain:
            own[_LATER] = writes
        try:
            module._load_from_state_dict(entries, prefix, own, True, *keys, faults)
        except ValueError:
            if "version" in own:
                raise
            # Some modules refuse a state with no version, which a dict of arrays or a published file never has.
            module._load_from_state_dict(entries, prefix, {**own, "version": module._version}, True, *keys, faults)
        for name, child in module._modules.items():
            if child is not None:
                start = f"{prefix}{name}."
                visit(child, {key: value for key, value in entries.items() if key.startswith(start)}, start)
        for hook in list(module._load_state_dict_post_hooks.values()):
            hook(module, keys)

    keys.unexpected_keys.extend(key for key in state if not isinstance(key, str))
    visit(root, {key: value for key, value in state.items() if isinstance(key, str)}, "")
    if strict and any(keys):
        own = root.state_dict()
        faults[:0] = [
            *(f"missing {key!r}{_describe('expected', own, key)}" for key in keys.missing_keys),
            *(f"unexpected {key!r}{_describe('got', state, key)}" for key in keys.unexpected_keys),
        ]
    if faults:
        heading = f"load_state_dict: the state does not fit {type(root).__name__}{', which is unchanged' * is_plain}:"
        raise RuntimeError("\n  ".join([heading, *faults]))
    for write in writes:
        write()
    return keys


def own_tensors(module: Any) -> dict[str, Tensor]:
    """A module's part in its state dict, without its submodules'."""
    saved = {name: x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return {name: x for name, x in (*module._parameters.items(), *saved.items()) if x is not None}


def load_own(
    module: Any, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any], keys: IncompatibleKeys
) -> list[str]:
    """Loads `own_tensors` and any extra state, adds to `keys`, and returns the faults."""
    faults, targets = [], own_tensors(module)
    for name, target in targets.items():
        key = prefix + name
        if key not in state:
            # Many published checkpoints are older than batch norm's counter, and PyTorch takes them too.
            if name != "num_batches_tracked":
                keys.missing_keys.append(key)
            continue
        try:
            source = _source(state[key], target)
        except (TypeError, ValueError, RuntimeError) as error:
            faults.append(f"{key!r}: {error}")
            continue
        write = partial(_assign, module, name) if metadata.get("assign_to_params_buffers") else partial(_copy, target)
        if _LATER in metadata:
            metadata[_LATER].append(partial(write, source))
        else:
            write(source)
    known = {*targets}
    if hasattr(type(module), "set_extra_state"):
        known.add(EXTRA)
        if prefix + EXTRA in state:
            module.set_extra_state(state[prefix + EXTRA])
        else:
            keys.missing_keys.append(prefix + EXTRA)
    for key in state:
        first, dot, _ = key.removeprefix(prefix).partition(".")
        if key.startswith(prefix) and (module._modules.get(first) is None if dot else first not in known):
            keys.unexpected_keys.append(key)
    return faults


def _copy(target: Tensor, source: Tensor) -> None:
    with hs.no_grad():
        target.copy_(source)


def _assign(module: Any, name: str, source: Tensor) -> None:
    setattr(
        module, name, Parameter(source, getattr(module, name).requires_grad) if name in module._parameters else source
    )


def _source(value: Any, target: Tensor) -> Tensor:
    source = as_saved_tensor(value)
    if target.shape == () and source.shape == (1,):  # some writers cannot store a scalar
        return source.reshape(())
    if source.shape != target.shape:
        raise ValueError(f"got shape {tuple(source.shape)}, expected {tuple(target.shape)}")
    return source


def _describe(verb: str, state: Mapping[str, Any], key: str) -> str:
    if key not in state:
        return ""
    value = state[key]
    return f": {verb} shape {tuple(value.shape)}" if hasattr(value, "shape") else f": {verb} {type(value).__name__}"
