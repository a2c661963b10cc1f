"""`hs.fx`, `hs.onnx` and `hs.overrides`: nothing is ever traced, and model files may ask."""

from typing import Any

from hangsafe._base import missing
from hangsafe._stand_ins.compiler import never

__path__: list[str] = []

is_in_onnx_export = has_torch_function = has_torch_function_unary = has_torch_function_variadic = never
handle_torch_function = missing.refusing("overrides.handle_torch_function", "ops do not call __torch_function__")
symbolic_trace, Tracer, export = map(missing.refusing, ("fx.symbolic_trace", "fx.Tracer", "onnx.export"))
Proxy, Node, Graph, GraphModule = (
    missing.refusing(f"fx.{name}", missing.why_not("trace")) for name in ("Proxy", "Node", "Graph", "GraphModule")
)


def wrap(fn_or_name: Any) -> Any:
    return fn_or_name


__getattr__ = missing.getattr_for(__name__, "hangsafe.fx")
