"""filelock: an acquire with no timeout only waits, although its loop counts its tries."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hangsafe._native import agent as native
from hangsafe._record.agent.turns import LOCK_LOOPS

if TYPE_CHECKING:
    from types import FrameType


def install(module: Any) -> None:
    def is_endless(frames: list[FrameType]) -> bool:
        calls = (native.variables_of(each) for each in frames if each.f_code.co_name == "acquire")
        call: dict[str, Any] = next(calls, {})
        if not issubclass(type(call.get("self")), module.BaseFileLock) or call.get("cancel_check"):
            return False
        timeout = call["self"]._context.timeout if call["timeout"] is None else call["timeout"]
        return timeout < 0

    LOCK_LOOPS["filelock"] = is_endless
