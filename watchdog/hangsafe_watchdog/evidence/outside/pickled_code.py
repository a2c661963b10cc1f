"""Finds the file of a function that cloudpickle has sent to a worker, as joblib does. Only its lines survive that."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from .. import procfs
from .loops import has_function_at

if TYPE_CHECKING:
    from hangsafe._native import NodeData

_PICKLED = "<dynamic-code>"

Place = tuple[str, int, str]  # file, line and function


def located(pid: int, place: Place) -> Place:
    """In the script of the worker's parent, if that has such a function there."""
    file, line, function = place
    worker = procfs.Process.find(pid) if file == _PICKLED else None
    if worker is None:
        return place
    words = procfs.read(worker.parent, "cmdline").split("\0")
    paths = (os.path.join(procfs.link(worker.parent, "cwd"), word) for word in words if word.endswith(".py"))
    return next((path for path in paths if has_function_at(pid, path, line, function)), file), line, function


def locate_all(pid: int, nodes: list[NodeData]) -> None:
    for node in nodes:
        if site := node.get("site"):
            node["site"] = located(pid, site)
        if (wait := node.get("wait")) and wait["site"]:
            wait["site"] = located(pid, wait["site"])
        if sites := node.get("target_sites"):
            node["target_sites"] = [each and located(pid, each) for each in sites]
