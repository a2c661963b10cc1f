"""`hs.jit`: there is no TorchScript. Marked code runs as the Python that it is."""

from typing import Any, Dict, Final, List, Optional, Tuple  # noqa: F401, UP035  (`jit.annotations` has these)

from hangsafe._base import missing
from hangsafe._stand_ins.compiler import never, unchanged
from hangsafe.nn.module import Module

__path__: list[str] = []

script = script_method = script_if_tracing = _script_if_tracing = unchanged
ignore = unused = export = interface = _overload = _overload_method = unchanged
is_scripting = is_tracing = never
trace = missing.refusing("jit.trace")
save = load = missing.refusing("jit.save and jit.load", "use hs.save and hs.load on the state dict")


class ScriptModule(Module):
    pass


class BroadcastingList2(list[Any]):
    pass


def annotate(the_type: Any, the_value: Any) -> Any:
    return the_value


def Attribute(value: Any, type: Any) -> Any:
    return value


__getattr__ = missing.getattr_for(__name__, "hangsafe.jit")
