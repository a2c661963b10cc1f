"""`hs.save` and `hs.load`. Tensors are named by their keys joined with dots, and all else is JSON in the metadata."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

import hangsafe as hs
from hangsafe._base import capturing
from hangsafe._base.checks import keywords, type_name
from hangsafe._device.backends import DeviceLike
from hangsafe._saving import tensor_file
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn.state import as_saved_tensor

_KEY = "hangsafe"
_VERSION = 1
_SEQUENCES = {"list": list, "tuple": tuple}


class Contents:
    """A state taken apart for writing. It shares the tensors, but nothing else."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"save: got {type_name(state)}, expected a dict, such as model.state_dict()")
        self.tensors: dict[str, Tensor] = {}
        self._metadata = {"format": "pt"}  # Hugging Face's loaders ask for this
        structure = self._encode(state, ())
        if list(self.tensors) != list(state) or not all(map(_is_array, state.values())):
            self._metadata[_KEY] = json.dumps({"version": _VERSION, "state": structure}, separators=(",", ":"))

    def write(self, path: str) -> None:
        tensor_file.write(path, self.tensors, self._metadata)

    def _encode(self, value: Any, keys: tuple[Any, ...]) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, (list, tuple)):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [self._encode(item, (*keys, number)) for number, item in enumerate(value)]}
        name = ".".join(map(str, keys))
        if isinstance(value, Mapping):
            value = {key.item() if isinstance(key, np.generic) else key: item for key, item in value.items()}
            if wrong := [key for key in value if not isinstance(key, (str, int))]:
                raise TypeError(f"save: got the key {wrong[0]!r} in {name or 'the state'}, expected a str or an int")
            return {"dict": [[key, self._encode(item, (*keys, key))] for key, item in value.items()]}
        if not _is_array(value):
            advice = "; save its state_dict()" if hasattr(value, "state_dict") else ""
            raise TypeError(
                f"save: {name!r} is a {type_name(value)}, expected tensors, arrays, numbers, strings or None, "
                f"in dicts, lists or tuples{advice}"
            )
        while name in self.tensors or name == tensor_file.METADATA:
            name += "_"
        try:
            self.tensors[name] = _as_tensor(value)
        except TypeError as error:
            raise TypeError(f"save: {name!r}: {error}") from None
        return {"tensor": name}


def _as_tensor(value: Any) -> Tensor:
    """NumPy cannot read PyTorch's parameters or its bfloat16, and .pth files hold both."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return as_saved_tensor(value)
    if value.dtype is torch.bfloat16:
        return hs.tensor(value.float().numpy(force=True), hs.bfloat16)
    return as_saved_tensor(value.numpy(force=True))


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


@keywords
def save(state: Mapping[Any, Any], path: str | os.PathLike[str]) -> None:
    """Writes a dict of tensors and plain values as one safetensors file, which is replaced whole or not at all."""
    capturing.refuse("hs.save")
    Contents(state).write(os.path.expanduser(path))


@keywords
def load(path: str | os.PathLike[str], map_location: DeviceLike = None) -> dict[Any, Any]:
    """What `save` was given, or the tensors of any safetensors file. They are on the CPU unless a device is named."""
    path = os.path.expanduser(path)
    tensors, metadata = tensor_file.read(path)
    if map_location is not None:
        tensors = {name: tensor.to(hs.device(map_location)) for name, tensor in tensors.items()}
    if _KEY not in metadata:
        return tensors
    try:
        described = json.loads(metadata[_KEY])
        version = described["version"]
        if version == _VERSION:
            return dict(_decode(described["state"], tensors))
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: the state in its header is damaged: {error!r}") from None
    raise ValueError(f"{path}: it has format {version!r}, and this hangsafe reads format {_VERSION}: upgrade it")


def _decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _decode(item, tensors) for key, item in content}
    return _SEQUENCES[kind](_decode(item, tensors) for item in content)
