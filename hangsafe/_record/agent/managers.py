"""multiprocessing.Manager: a proxy's wait for a lock, queue or event, which from outside is only a silent socket."""

from __future__ import annotations

import os
import sys

from hangsafe import _native
from hangsafe._base import marks
from hangsafe._record.agent import parties
from hangsafe._record.agent.enders import awaited
from hangsafe._record.agent.references import name_of
from hangsafe._record.agent.spans import call_while
from hangsafe._record.agent.wrapping import around, guarded, standard_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LOCKS = ("Lock", "RLock")
# By type and method: the kind of the node, and the timeout's place among the arguments.
_WAITS = {
    **{(name, "acquire"): ("lock", 1) for name in _LOCKS},
    **{(name, "acquire"): ("semaphore", 1) for name in ("Semaphore", "BoundedSemaphore")},
    **{(name, "get"): ("queue", 1) for name in ("Queue", "JoinableQueue")},
    **{(name, "put"): ("queue-room", 2) for name in ("Queue", "JoinableQueue")},
    **{(name, "join"): ("queue-tasks", 0) for name in ("Queue", "JoinableQueue")},
    **{(name, "wait"): (name.lower(), 0) for name in ("Event", "Barrier", "Condition")},
}


def install(module: Any) -> None:
    around(module.BaseProxy, "_callmethod", _call)
    around(module.Server, "serve_forever", _serve)


def _serve(real: Callable[..., None], server: Any) -> None:
    """The manager's own process would otherwise be taken for one that may end every wait."""
    if not _native.started() or not parties.is_worker_process:
        return real(server)
    makers = (standard_name(getattr(entry[0], "__module__", "builtins")) for entry in server.registry.values())
    runs_no_program = all(module.partition(".")[0] in sys.stdlib_module_names for module in makers)
    helper = parties.fact(marks.HELPER, os.getpid()) if runs_no_program else None
    with _native.Wait("work", idle=True, provable=False):
        real(server)
    del helper
    return None


def _call(real: Callable[..., object], proxy: Any, *args: Any, **kwargs: Any) -> object:
    plan = guarded(_describe, proxy, *args[:3]) if args and not kwargs and _native.started() else None
    if plan is None:
        return real(proxy, *args, **kwargs)
    wait, lock, timeout = plan
    result = call_while(wait, real, (proxy, *args), {}, lambda result: result is not False, timeout)
    if lock and result:
        guarded(_take, lock)
    return result


def _describe(
    proxy: Any, method: str, args: Any = (), kwargs: Any = None
) -> tuple[_native.Wait, Any, float | None] | None:
    token = proxy._token
    # Others than this job's processes may use a manager that listens on the network.
    if not isinstance(token.address, str):
        return None
    if method == "release" and token.typeid in _LOCKS:
        _node(proxy, "lock").release()
    if (token.typeid, method) not in _WAITS:
        return None
    kind, position = _WAITS[token.typeid, method]
    timeout = args[position] if len(args) > position else (kwargs or {}).get("timeout")
    timeout = min(timeout, 1e9) if isinstance(timeout, (int, float)) and timeout >= 0 else None
    node, is_lock = _node(proxy, kind), kind == "lock"
    idle = not is_lock and not parties.leads()
    wait = _native.Wait(kind.partition("-")[0], [node], timeout=timeout, provable=False, idle=idle)
    return wait, node if is_lock else None, timeout


def _node(proxy: Any, kind: str) -> _native.Node:
    key = proxy._token.address[-16:].lstrip("\0") + proxy._token.id
    detail = marks.mark(marks.SHARED_LOCK if kind == "lock" else marks.SHARED, key)
    return awaited(proxy, kind, lambda: name_of(proxy, sys._getframe()), detail).node


def _take(lock: _native.Node) -> None:
    lock.hold()
    lock.publish()
