"""Finds the source of a site that names no file: native frames, a notebook's cell, or a pickled function."""

from __future__ import annotations

import ast
import functools
import os
import warnings
from typing import TYPE_CHECKING

from .. import procfs
from ..native_lines import NATIVE, source_line
from .files import owner

if TYPE_CHECKING:
    from hangsafe._native import NodeData

_PICKLED = "<dynamic-code>"

Place = tuple[str, int, str]  # file, line and function


def located(pid: int, place: Place) -> Place:
    """A pickled function keeps only its lines. They are looked for in the script of the worker's parent."""
    file, line, function = place
    if file.startswith(NATIVE):  # a root watcher must not read a file on another user's word
        return source_line(file) if owner(pid) in (0, os.geteuid()) else ("<unknown>", 0, "<unknown>")
    if "/ipykernel_" in file and (cell := procfs.link(pid, f"root{file}")):
        return os.path.join(os.path.dirname(file), os.path.basename(cell)), line, function
    worker = procfs.Process.find(pid) if file == _PICKLED else None
    if worker is None:
        return place
    words = procfs.read(worker.parent, "cmdline").split("\0")
    paths = (os.path.join(procfs.link(worker.parent, "cwd"), word) for word in words if word.endswith(".py"))
    name = function.split(".")[-1]
    wanted = ("" if name.startswith("<") else name, line)  # a comprehension is known by its line alone
    return next((path for path in paths if wanted in _function_lines(pid, path)), file), line, function


@functools.lru_cache(maxsize=16)
def _function_lines(pid: int, path: str) -> set[tuple[str, int]]:
    """Nothing of another user's job, since a root watcher must not read a file on that one's word."""
    try:
        if owner(pid) not in (0, os.geteuid()) or not os.path.isfile(path):
            return set()
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(file.read(1 << 20))))
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return set()
    functions = [each for each in nodes if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)]
    lines = ((each, range(each.lineno, (each.end_lineno or 0) + 1)) for each in functions)
    return {(name, line) for each, span in lines for line in span for name in (getattr(each, "name", ""), "")}


def locate_all(pid: int, nodes: list[NodeData]) -> None:
    for node in nodes:
        if site := node.get("site"):
            node["site"] = located(pid, site)
        if (wait := node.get("wait")) and wait["site"]:
            wait["site"] = located(pid, wait["site"])
        if sites := node.get("target_sites"):
            node["target_sites"] = [each and located(pid, each) for each in sites]
