"""`hs.compile` and `hs.compiler` change nothing: ops are always fused, and `hs.capture` makes a CUDA graph."""

from typing import Any

from hangsafe._base import missing


def unchanged(target: Any = None, /, *args: Any, **options: Any) -> Any:
    """A decorator that may be given options."""
    return target if callable(target) else unchanged


def never(*args: Any) -> bool:
    return False


def compile(model: Any = None, **options: Any) -> Any:
    return unchanged(model)


def reset() -> None:
    pass


disable = allow_in_graph = assume_constant_result = unchanged
is_compiling = is_dynamo_compiling = is_exporting = never
graph_break = cudagraph_mark_step_begin = reset

__getattr__ = missing.getattr_for(__name__, "hangsafe.compiler")
