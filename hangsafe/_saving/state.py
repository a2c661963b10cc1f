"""`hs.save` and `hs.load`. Tensors are named by their keys joined with dots, and all else is JSON in the metadata."""

from __future__ import annotations

import json
import os
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

import hangsafe as hs
from hangsafe._base import capturing
from hangsafe._base.checks import keywords, type_name
from hangsafe._saving import tensor_file
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn.state import as_saved_tensor

_KEY = "hangsafe"
_VERSIONS = "hangsafe.versions"  # for each state dict, by its place: each module's `_version`
_VERSION = 1
_SEQUENCES = {"list": list, "tuple": tuple}


class Contents:
    """A state taken apart for writing. It shares the tensors, but nothing else."""

    def __init__(self, state: Any) -> None:
        if not isinstance(state, Mapping | list | tuple | Tensor):
            raise TypeError(f"save: got {type_name(state)}, expected a dict, such as model.state_dict()")
        self._versions: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self._metadata = {"format": "pt"}  # Hugging Face's loaders ask for this
        structure = self._encode(state, ())
        if self._versions:
            self._metadata[_VERSIONS] = json.dumps(self._versions, separators=(",", ":"))
        if (
            not isinstance(state, Mapping)
            or list(self.tensors) != list(state)
            or not all(map(_is_array, state.values()))
        ):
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
            modules = getattr(value, "_metadata", {})
            if any(each.get("version") != 1 for each in modules.values()):
                self._versions[name] = {path: each.get("version") for path, each in modules.items()}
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
def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Writes a dict of tensors and plain values as one safetensors file, which is replaced whole or not at all."""
    capturing.refuse("hs.save")
    Contents(state).write(os.path.expanduser(path))


@keywords
def load(path: str | os.PathLike[str], map_location: Any = None, *, weights_only: bool | None = None) -> Any:
    """What `save` was given, or the tensors of any safetensors file. They are on the CPU unless a device is named.

    `weights_only` changes nothing, since no code is ever loaded.
    """
    path = os.path.expanduser(path)
    tensors, metadata = tensor_file.read(path)
    if map_location is not None:
        tensors = {name: _placed(tensor, map_location) for name, tensor in tensors.items()}
    try:
        versions = json.loads(metadata.get(_VERSIONS, "{}"))
        if _KEY not in metadata:
            return _with_versions(tensors, versions.get(""))
        described = json.loads(metadata[_KEY])
        version = described["version"]
        if version == _VERSION:
            if not isinstance(described["state"], dict):
                raise ValueError("it is no dict, list or tensor")
            return _decode(described["state"], tensors, versions, ())
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: the state in its header is damaged: {error!r}") from None
    raise ValueError(f"{path}: it has format {version!r}, and this hangsafe reads format {_VERSION}: upgrade it")


def _placed(tensor: Tensor, where: Any) -> Tensor:
    """A file names no devices, so all its tensors count as the CPU's."""
    if callable(where):
        return tensor if (moved := where(tensor, "cpu")) is None else moved
    if isinstance(where, Mapping):
        where = where.get("cpu", "cpu")
    return tensor.to(hs.device(where))


def _with_versions(state: dict[Any, Any], versions: Mapping[str, Any] | None) -> dict[Any, Any]:
    if versions is None:
        return state
    state = OrderedDict(state)
    vars(state)["_metadata"] = {path: {"version": version} for path, version in versions.items()}
    return state


def _decode(value: Any, tensors: Mapping[str, Tensor], versions: Mapping[str, Any], keys: tuple[Any, ...]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        state = {key: _decode(item, tensors, versions, (*keys, key)) for key, item in content}
        return _with_versions(state, versions.get(".".join(map(str, keys))))
    return _SEQUENCES[kind](_decode(item, tensors, versions, (*keys, number)) for number, item in enumerate(content))
