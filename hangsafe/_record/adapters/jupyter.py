"""Jupyter: a cell is a piece of work. A kernel is otherwise idle, and so is a client that runs a notebook."""

from __future__ import annotations

import os
import shutil
from typing import TYPE_CHECKING, Any

from hangsafe._base import marks
from hangsafe._record import runtime
from hangsafe._record.agent import spans
from hangsafe._record.agent.wrapping import around, guarded

if TYPE_CHECKING:
    from collections.abc import Callable


def install_app(module: Any) -> None:
    spans.span_during(module.IPKernelApp, "start", lambda _: spans.housekeeping())


def install_shell(module: Any) -> None:
    spans.span_during(module.ZMQInteractiveShell, "run_cell", _cell)
    spans.span_during(
        module.ZMQInteractiveShell, "run_cell_async", lambda *args: None if _is_in_cell() else _cell(*args)
    )


def install_kernel(module: Any) -> None:
    spans.span_during(module.Kernel, "_input_request", lambda *_: spans.serving())


def install_compiler(module: Any) -> None:
    def cache(
        real: Callable[..., str], compiler: object, source: str, number: int = 0, *args: Any, **kwargs: Any
    ) -> str:
        path = real(compiler, source, number, *args, **kwargs)
        guarded(_keep_source, module.get_tmp_directory(), path, source, number)
        return path

    around(module.XCachingCompiler, "cache", cache)


def install_client(module: Any) -> None:
    spans.span_during(module.NotebookClient, "async_execute_cell", lambda *_: spans.housekeeping())


def _is_in_cell() -> bool:
    return (span := spans.current.get()) is not None and span.name.startswith("cell ")


def _cell(shell: Any, source: str = "", *_: object) -> spans.Span:
    return spans.Span(f"cell {shell.execution_count}", marks.REQUEST)


def _keep_source(folder: str, path: str, source: str, number: int) -> None:
    """A cell's frames name a file that only the kernel's debugger writes. This links it to one to quote from."""
    if os.path.dirname(path) != folder:
        return
    if not os.path.isdir(folder):
        os.mkdir(folder, 0o700)
        runtime.at_exit(lambda: shutil.rmtree(folder, ignore_errors=True))
    if os.lstat(folder).st_uid == os.geteuid():
        with open(f"{folder}/cell {number}", "w", encoding="utf-8", errors="replace") as file:
            file.write(source)
        os.symlink(f"cell {number}", f"{path}.new")
        os.replace(f"{path}.new", path)
