"""`hs.utils._pytree`, for nested tuples, lists and dicts. Any other container is a leaf."""

from collections.abc import Callable, Iterable
from typing import Any

from hangsafe._base import trees

tree_flatten = trees.flatten


def tree_unflatten(leaves: Iterable[Any], treespec: trees.Structure) -> Any:
    return trees.unflatten(treespec, leaves)


def tree_map(func: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = trees.flatten(tree)
    return trees.unflatten(structure, map(func, leaves))
