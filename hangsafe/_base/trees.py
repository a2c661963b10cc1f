"""Taking nested tuples, lists and dicts apart, and putting them together again around other leaves."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

Structure = tuple[Any, ...] | None  # None for a leaf, else (type, keys or None, children)


def flatten(tree: object) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _take_apart(tree, leaves)


def _take_apart(node: Any, leaves: list[Any]) -> Structure:
    kind = type(node)
    if kind in (dict, OrderedDict):
        return kind, tuple(node), tuple(_take_apart(child, leaves) for child in node.values())
    if kind in (tuple, list) or (isinstance(node, tuple) and (hasattr(kind, "_make") or kind.__name__ == "Size")):
        return kind, None, tuple(_take_apart(child, leaves) for child in node)
    leaves.append(node)
    return None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    values = [_build(child, leaves) for child in children]
    if keys is not None:
        return kind(zip(keys, values, strict=True))
    return kind._make(values) if hasattr(kind, "_make") else kind(values)
